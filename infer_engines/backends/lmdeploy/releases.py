"""What each release of LMDeploy has. Imports nothing of LMDeploy's."""

from infer_engines.backends.external.releases import Releases

# 0.7.0 can hang when a request is stopped, and its TurboMind cannot be told to go past the tokenizer's EOS.
RELEASES = Releases("lmdeploy", (">=0.7.1,<0.19",))

PYTORCH = ">=0.14"
TURBOMIND_RELOADS = "<0.14"
TURBOMIND_SLEEPS = ">=0.10,<0.14"
TURBOMIND_TAKES_DEVICES = ">=0.9"  # and has update_params. Before, both come from a patch.
TURBOMIND_YIELDS_DELTAS = ">=0.10.2"
TURBOMIND_READS_ROPE_PARAMETERS = ">=0.13"
ASKS_TO_TRUST_CODE = ">=0.13"
