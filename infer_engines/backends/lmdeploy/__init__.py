"""LMDeploy's two engines. It is imported only when one is loaded."""
