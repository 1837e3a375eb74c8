"""Serves one model on all hosts with vLLM.

On the launcher:  options and model -> hosts (memory, links) -> split -> planning (vLLM's arguments)
In each rank:     server, which runs vLLM, and plugin, which vLLM loads on a GPU
"""
