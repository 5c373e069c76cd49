"""Counts a native engine's graphs and their replays, on a CPU."""

from dataclasses import dataclass

from infer_engines.backends.native.cpu.recorder import CpuRecorder


@dataclass
class Graph:
    replay: object
    replays: int = 0

    def __call__(self):
        self.replays += 1
        self.replay()


def watch(monkeypatch):
    """The list to which each capture adds its graph. Batches may be as large as on a GPU."""
    graphs, capture = [], CpuRecorder.capture

    def counted(self, step):
        graphs.append(Graph(capture(self, step)))
        return graphs[-1]

    monkeypatch.setattr(CpuRecorder, "capture", counted)
    monkeypatch.setattr(CpuRecorder, "largest_batch", 512)
    return graphs
