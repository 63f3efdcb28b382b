"""Stack files, and the ones that ship with Omnibus."""
