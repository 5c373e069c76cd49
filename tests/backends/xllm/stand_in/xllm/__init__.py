"""A stand-in for the part of xLLM's Python package that the backend uses. `xllm_export` stands in for its C++."""

import xllm_export
from xllm_export import RequestParams, VLMMaster

from xllm.pybind.llm import LLM

__all__ = ["LLM", "RequestParams", "VLMMaster", "xllm_export"]
