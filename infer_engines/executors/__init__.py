"""Any backend, run in other processes under this one's front: in a child process, or as replicas on Ray."""
