"""Routing replay: makes a trainer's MoE layers use the experts that an engine has recorded."""
