from omnibus_deploy.cli import main

main()
