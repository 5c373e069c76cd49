"""What the backends over another library's engine have in common."""
