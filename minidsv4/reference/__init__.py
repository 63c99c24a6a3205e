"""DeepSeek-V4.1 over one whole sequence, in plain PyTorch. It shares only configs with the engine.

Read `ops.py` and `model.py` first: with `engram.py` and `rounding.py` they define the model.
`replay.py` and `dspark.py` add decoder replay and the drafter. `checkpoint.py` reads the weights,
and `api.py` holds the public `ReferenceModel`.
"""
