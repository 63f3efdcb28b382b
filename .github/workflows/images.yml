name: images

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  images:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Make room for CUDA
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache

      - name: Build
        run: |
          for target in gateway worker worker-cpu worker-cuda; do
            docker build --file deploy/Dockerfile --target "$target" --tag "omnibus-image-$target" .
          done

      - name: Speak through the default stack, and hear it
        run: |
          docker compose up --build --wait --wait-timeout 900
          curl --fail-with-body http://127.0.0.1:8000/v1/audio/speech -H 'Content-Type: application/json' \
            -d '{"input": "Hello from the images."}' -o hello.wav
          curl --fail-with-body http://127.0.0.1:8000/v1/audio/transcriptions -F file=@hello.wav -o heard.json
          grep -i hello heard.json

      - name: Unload Piper, and speak again
        run: |
          docker compose exec -T gateway omnibus models unload piper
          curl --fail-with-body http://127.0.0.1:8000/v1/audio/speech -H 'Content-Type: application/json' \
            -d '{"input": "Hello again."}' -o again.wav

      # A runner has no GPU, so this image proves itself on the CPU.
      - name: Speak through the CUDA image
        run: docker run --rm --no-healthcheck omnibus-image-worker-cuda check piper

      - name: Show the logs
        if: failure()
        run: docker compose logs

      - name: Publish
        if: startsWith(github.ref, 'refs/tags/v')
        env:
          TOKEN: ${{ github.token }}
        run: |
          echo "$TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          for target in gateway worker worker-cpu worker-cuda; do
            for tag in "${GITHUB_REF_NAME#v}" latest; do
              docker tag "omnibus-image-$target" "ghcr.io/${GITHUB_REPOSITORY,,}-$target:$tag"
              docker push "ghcr.io/${GITHUB_REPOSITORY,,}-$target:$tag"
            done
          done
