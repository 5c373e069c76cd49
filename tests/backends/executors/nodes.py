"""A Ray cluster of several nodes on this machine."""

import contextlib
import os
from unittest import mock

from infer_engines.executors.ray_cluster import _on_loopback


@contextlib.contextmanager
def cluster_of(*nodes):
    """Yields its address. Each node has the arguments of `Cluster.add_node`."""
    from ray.cluster_utils import Cluster

    with _on_loopback(), mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
        cluster = Cluster()
        try:
            for node in nodes:
                cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **node)
            yield cluster.address
        finally:
            cluster.shutdown()
