"""What `minidsv4 plan` prints: where the weights go, and the speed to expect."""

from dataclasses import dataclass

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.startup.capacity import GIB
from minidsv4.engine.startup.loading import choose_max_rows
from minidsv4.engine.startup.plan import (
    META,
    Plan,
    fit_plan,
    host_placements,
    make_plan,
    resident_plan,
)
from minidsv4.errors import StartupError
from minidsv4.kernels.sizes import cdiv
from minidsv4.model.footprint import dense_bytes, find_all
from minidsv4.model.layers.moe import MoE
from minidsv4.offload.locality import expected_hit_rate

STEP_OVER_FLOOR = 1.5  # at batch 1, the three benchmark models take 1.4 to 1.6 times their floor
SWAPPING_LINK_SHARE = 0.7  # of the link's speed, when as many bytes go the other way


@dataclass(frozen=True)
class Card:
    memory_bytes: float
    bandwidth: float  # bytes a second, like the next
    link_bandwidth: float  # from pinned host memory


# Only the H100 was measured. The others have their data sheet's bandwidth, and its link's speed, or
# half of that with PCIe 4.
CARDS = {
    "24 GB, RTX 4090": Card(23.5 * GIB, 1.0e12, 22.5e9),
    "32 GB, RTX 5090": Card(31.3 * GIB, 1.8e12, 45e9),
    "48 GB, RTX 6000 Ada": Card(47.4 * GIB, 0.96e12, 22.5e9),
    "80 GB, H100": Card(79.1 * GIB, 3.0e12, 45e9),
    "141 GB, H200": Card(139 * GIB, 4.8e12, 45e9),
}


@dataclass(frozen=True)
class Speed:
    """Of one request alone, without DSpark or communication."""

    floor_seconds: float  # to read a token's weights from the GPU's memory
    hit_rate: float
    miss_seconds: float  # for each token

    @property
    def tokens_per_second(self) -> float:
        return 1 / (STEP_OVER_FLOOR * self.floor_seconds + self.miss_seconds)


def _link_speed(plan: Plan, card: Card) -> float:
    swaps = plan.experts and plan.experts.swaps
    return card.link_bandwidth * (SWAPPING_LINK_SHARE if swaps else 1)


def expected_speed(plan: Plan, card: Card) -> Speed:
    model = plan.model.model
    world_size = plan.options.tensor_parallel_size
    layers = find_all(model, MoE)
    routed_bytes = sum(cdiv(moe.router.topk, world_size) * moe.expert_bytes for moe in layers)
    hit_rate = expected_hit_rate(plan.experts.cached_share) if plan.experts else 1.0
    return Speed(
        floor_seconds=(dense_bytes(model) + routed_bytes) / card.bandwidth,
        hit_rate=hit_rate,
        miss_seconds=(1 - hit_rate) * routed_bytes / _link_speed(plan, card),
    )


def describe(options: EngineOptions, config: ModelConfig, card: Card, host_bytes: float) -> str:
    plan = make_plan(options, config, card.memory_bytes, host_bytes)
    speed = expected_speed(plan, card)
    world_size = options.tensor_parallel_size
    rows = {
        "weights per rank": f"{plan.weight_bytes / GIB:.2f} GiB",
        "step and graphs": f"{plan.step_bytes / GIB:.2f} GiB per rank, estimated",
        "host memory": f"{plan.host_bytes * world_size / GIB:.2f} GiB, over all ranks",
        "cache capacity": f"{plan.cache_tokens(card.memory_bytes):,} tokens",
        "floor per token": f"{speed.floor_seconds * 1e3:.2f} ms at {card.bandwidth / 1e12:g} TB/s, "
        "without communication",
    }
    if plan.engram_bytes:
        rows["Engram's tables"] = f"{plan.engram_bytes * world_size / GIB:.2f} GiB, {_engram(plan)}"
    if experts := plan.experts:
        chunk_rows = plan.options.max_num_batched_tokens or 0
        link_speed = _link_speed(plan, card)
        chunk_seconds = experts.num_uncached * experts.expert_bytes / link_speed
        rows |= {
            "expert cache": experts.describe(),
            "misses per token": f"{speed.miss_seconds * 1e3:.2f} ms at "
            f"{link_speed / 1e9:.3g} GB/s, with {speed.hit_rate:.0%} hits",
            "decode": f"about {speed.tokens_per_second:.0f} tokens/s for one request",
            "prefill": f"about {chunk_seconds:.1f} s for each chunk of {chunk_rows:,} tokens",
        }
    title = f"{config.model_type} on {world_size} × {card.memory_bytes / GIB:.0f} GiB"
    return "\n".join([title, *(f"{name:<19}{text}" for name, text in rows.items())])


def describe_cards(options: EngineOptions, config: ModelConfig, host_bytes: float) -> str:
    """One line for each card."""
    resident = resident_plan(options, config)
    columns = "{:<21}{:>8}{:>6}{:>10}{:>8}{:>10}{:>10}  {}"
    titles = ["card", "cached", "hits", "tokens/s", "chunk", "host GiB", "at least", "Engram"]
    lines = [columns.format(*titles)]
    for name, card in CARDS.items():
        try:
            plan = fit_plan(resident, card.memory_bytes, host_bytes)
        except StartupError as error:
            lines.append(f"{name:<21}{error}")
            continue
        speed = expected_speed(plan, card)
        *_, smallest = host_placements(plan, may_use_disk=options.engram_memory == "auto")
        line = columns.format(
            name,
            f"{plan.experts.cached_share:.0%}" if plan.experts else "all",
            f"{speed.hit_rate:.0%}",
            f"{speed.tokens_per_second:.0f}",
            f"{choose_max_rows(plan.options, META):,}",
            plan.needed_host_gib,
            smallest.needed_host_gib,
            _engram(plan) if plan.engram_bytes else "none",
        )
        lines.append(line)
    return "\n".join(lines)


def _engram(plan: Plan) -> str:
    places = {"gpu": "on the GPU", "host": "in host memory", "disk": "on disk"}
    return places[plan.options.engram_memory]
