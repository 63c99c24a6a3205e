"""DSpark's tensors. Its layers are sharded as the model's are, and every rank has the rest."""

from typing import Any

from minidsv4.model.base import Model
from minidsv4.model.deepseek_v4 import DeepseekV4
from minidsv4.model.loading.base import ModelLoader
from minidsv4.model.loading.deepseek_v41 import DeepseekV41Loader
from minidsv4.speculative.dspark import DSpark, DSparkV4


def load_drafter(loader: ModelLoader[Any], model: Model[Any, Any]) -> DSpark | None:
    if not loader.with_drafter:
        return None
    assert isinstance(loader, DeepseekV41Loader), "no other architecture has a drafter"
    config = loader.config
    hidden_size = config.hidden_size
    markov_rank = config.dspark_markov_rank
    scopes = [loader.root.scope(f"mtp.{i}") for i in range(config.num_nextn_predict_layers)]
    first = scopes[0]
    last = scopes[-1]
    taps_size = hidden_size * len(config.dspark_target_layer_ids)
    drafter = DSpark(
        config=config,
        embed=model.embed,
        head=model.head,
        main_proj=first.linear(taps_size, {"main_proj": hidden_size}),
        main_norm=first.rmsnorm("main_norm", hidden_size),
        layers=[
            loader.load_block(scope, layer_id)
            for layer_id, scope in enumerate(scopes, start=config.num_hidden_layers)
        ],
        norm=last.rmsnorm("norm", hidden_size),
        markov_embed=last.embedding("markov_head.embed", config.vocab_size, markov_rank),
        markov_head=last.linear_unquantized(markov_rank, {"markov_head.head": config.vocab_size}),
        confidence_head=last.linear_unquantized(
            hidden_size + markov_rank, {"confidence_head.proj": 1}
        ),
    )
    if isinstance(model, DeepseekV4):
        return DSparkV4(**vars(drafter), hc_head=loader.load_mixer(last, "hc_head", only_pre=True))
    return drafter
