"""KV pools, page allocation, the prefix cache, and the translation from rows to slots."""
