"""Steps that are captured once and then replayed."""
