"""A small package to patch, and patches for it."""

from patches.patch import Patch

SOURCE = """
import os

MODE_AT_IMPORT = os.environ.get("GADGET_MODE")

def count():
    return 1

class Base:
    def inherited(self):
        return 1

class Gadget(Base):
    @classmethod
    def make(cls):
        return cls

    @staticmethod
    def fixed():
        return 1
"""


def install(folder, version, source=SOURCE):
    (folder / "gadget.py").write_text(source)
    (folder / "gadget-0.dist-info").mkdir(exist_ok=True)
    (folder / "gadget-0.dist-info/METADATA").write_text(f"Name: gadget\nVersion: {version}\n")


def plus(amount):
    return lambda function: lambda *arguments: function(*arguments) + amount


def patch(name, **fields):
    return Patch(**{"name": name, "package": "gadget", "versions": ">=1.2,<2", "reason": "it miscounts"} | fields)


TEN = patch("ten", wraps={"gadget:count": plus(10)}, environment={"GADGET_MODE": "safe"})
HUNDRED = patch("hundred", wraps={"gadget:count": plus(100)})
