"""The program that describes a host, tries its links, and watches a job's processes there."""
