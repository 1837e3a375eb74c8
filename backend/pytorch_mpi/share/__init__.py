"""`run --share` on the launcher. agent/files/ has the hosts' side."""
