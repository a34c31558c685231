"""These tests need vLLM's environment, and run with scripts/test-vllm."""

import os

if os.environ.get("VLLM_HOST_IP") != "127.0.0.1" or not os.environ.get("VLLM_NO_USAGE_STATS"):
    collect_ignore_glob = ["*"]
