"""Runs any backend in other processes, under one engine: in a child process, or as replicas on Ray."""
