"""Other forms of a target: a bundle, a wheel, a Dockerfile, a CI workflow."""
