"""Model configs, engine options and sampling parameters, validated by pydantic."""
