"""Files, processes, downloads, templates and the conda tools. It knows nothing of targets."""
