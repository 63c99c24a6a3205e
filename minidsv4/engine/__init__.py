"""Token ids in, token ids out. The step loop is here; `startup/` builds it, `sampling/` ends it."""
