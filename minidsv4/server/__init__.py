"""The HTTP front end, and the processes in which it runs the engine.

A request passes through `app` (routes), `protocol` (validation), `handlers` (prompts and response
formats), `generation_response` (streaming), `engine_client` and `ipc`, and reaches `worker`.
"""
