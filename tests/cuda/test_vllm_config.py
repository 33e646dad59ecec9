"""vLLM's real config and start-up checks, as its CUDA platform makes them for each card."""

from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file
from transformers import AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.shapes import SIZES, config_of
from env_runners.engines import vllm_config
from env_runners.engines.spec import EngineSpec
from env_runners.models.nf4 import BYTES_PER_WEIGHT
from learner.models.model_info import inspect_model
from learner.plan.actor_specs import runner_spec
from learner.plan.memory_budget import CONTEXT, OVERHEAD
from learner.plan.memory_estimate import base_bytes
from learner.plan.plan import Plan
from learner.settings.validation import Settings
from learner.storage.configs import read_config
from scripts import fit_page
from tests.cuda import vllm_startup
from tests.cuda.process import patched_process
from tests.folders import save_tiny_model
from tests.product.installing import ROOT
from tests.product.test_guides import save_files
from tests.runs import ROWS

pytestmark = [pytest.mark.vllm, pytest.mark.fake_gpu]

T4, L4, L40S, H100 = (card for gpus, card in fit_page.CARDS.values() if gpus == 1)
GPUS = {
    T4: vllm_startup.Gpu("Tesla T4", (7, 5), T4.memory),
    L4: vllm_startup.Gpu("NVIDIA L4", (8, 9), L4.memory),
    L40S: vllm_startup.Gpu("NVIDIA L40S", (8, 9), L40S.memory),
    H100: vllm_startup.H100,
}
# The GPUs of the configs that are for several. The others are tried on each single card.
H100S = {"multi_node": 16, "node": 8, "cluster": 32}


@pytest.fixture(scope="module")
def process():
    with patched_process(vllm_startup.pretend_cuda) as call:
        yield call


def configs(folder, hybrid):
    from vllm import EngineArgs

    vllm_startup.insert(vllm_startup.H100)

    def spec(model_id=folder, **keys):
        source = inspect_model(Settings(model_id=model_id, precision="bf16", **keys))
        return EngineSpec(source.spec, source.chat, 512, gpus=1)

    wide = replace(spec(), gpus=2, shares_gpu=True, memory_share=0.4, args={"max_num_seqs": 700})
    made = {
        "plain": vllm_config.engine_config(spec()),
        "wide": vllm_config.engine_config(wide),
        "lora": vllm_config.engine_config(spec(lora_rank=12)),
        "hybrid": vllm_config.engine_config(spec(hybrid, lora_rank=8)),
        "no context": EngineArgs(**vllm_config.engine_arguments(spec())).create_engine_config(),
    }
    return {
        name: {
            "device": c.device_config.device_type,
            "limits": (c.scheduler_config.max_num_seqs, c.scheduler_config.max_num_batched_tokens),
            "context": c.model_config.max_model_len,
            "graphs": c.compilation_config.cudagraph_mode.name != "NONE",
            "prefixes": c.cache_config.enable_prefix_caching,
            "logprobs": c.model_config.logprobs_mode,
            "share": (c.cache_config.gpu_memory_utilization, c.model_config.enable_sleep_mode),
            "sleep frees": (c.use_cumem_cudagraph_pool, c.model_config.enable_nccl_comm_suspend),
            "workers": (
                c.parallel_config.world_size,
                c.parallel_config.distributed_executor_backend,
            ),
            "routes": c.aux_output_config.enable_return_routed_experts,
            "rank": c.lora_config and c.lora_config.max_lora_rank,
        }
        for name, c in made.items()
    }


def test_an_h100_gets_its_own_batch_limits_and_all_that_cohort_relies_on(process, tmp_path):
    folder = save_tiny_model(tmp_path / "plain", head_dim=64)
    hybrid = save_tiny_model(tmp_path / "hybrid", "qwen3_5_moe_text", head_dim=64)
    made = process(configs, folder, hybrid)
    plain = {
        "device": "cuda",
        "limits": (1024, 16_384),
        "context": 512,
        "graphs": True,
        "prefixes": True,
        "logprobs": "processed_logprobs",
        "share": (0.9, False),
        "sleep frees": (False, False),
        "workers": (1, "uni"),
        "routes": False,
        "rank": None,
    }
    wide = {"limits": (700, 16_384), "share": (0.4, True), "sleep frees": (True, True)}
    assert made == {
        "plain": plain,
        "wide": plain | wide | {"workers": (2, "mp")},
        "lora": plain | {"rank": 16},
        "hybrid": plain | {"rank": 8, "routes": True},
        "no context": plain | {"limits": (128, 2048)},
    }


@pytest.fixture
def folders(tmp_path, model_folder):
    """Models with their real shapes, but no weights."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    tokenizer.chat_template = (ROOT / "examples" / "tools.jinja").read_text()
    for size in SIZES:
        config = config_of(size)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        config.save_pretrained(tmp_path / size)
        tokenizer.save_pretrained(tmp_path / size)
        save_file({}, tmp_path / size / "model.safetensors")
    return {size: str(tmp_path / size) for size in SIZES}


def cells(folders):
    """Yields each cell of the table of GPUs: its name, a partial plan, its budget and GPU."""
    for size, folder in folders.items():
        for column, (gpus, card) in fit_page.CARDS.items():
            if found := fit_page.first_way(size, gpus, card):
                work = (budget := found[1]).engine.work
                spec, chat = replace(work.model, model_id=folder), SimpleNamespace(vision=None)
                plan = SimpleNamespace(model=SimpleNamespace(spec=spec, chat=chat))
                plan.settings, plan.context = work.settings, work.context
                plan.trains, plan.has_images, plan.parts = True, False, {}
                yield f"{size} on {column}", plan, budget, card


def examples(folders, tmp_path):
    """Yields the same for the examples and pages that mean a GPU, which use Qwen's models."""
    for page in ("gpus", "clusters"):
        save_files(page, tmp_path)
    for path in sorted([*(ROOT / "examples").glob("*.yaml"), *tmp_path.glob("*.yaml")]):
        if "model_id: Qwen/" not in path.read_text():
            continue
        values = read_config(path)
        size = values["model_id"].removeprefix("Qwen/Qwen").removeprefix("3-")
        values |= {"model_id": folders[size], "dataset": ROWS[3:], "eval_dataset": ROWS[:3]}
        plan = Plan.of(Settings.parse(values))
        for card in [H100] if path.stem in H100S else GPUS:
            budget = fit_page.planned(plan.workload, H100S.get(path.stem, 1), card)
            yield f"{path.name} on {GPUS[card].name}", plan, budget, card


def test_vllm_starts_for_each_cell_and_example_with_the_cache_that_was_planned(
    process, folders, tmp_path
):
    starts, problems = {}, {}
    for name, plan, budget, card in chain(cells(folders), examples(folders, tmp_path)):
        engine, spec = budget.engine, runner_spec(plan, budget.placement, budget).engine
        base = base_bytes(engine.work, engine.width) / engine.gpus
        if spec.model.four_bit:  # Its scales are made only as it loads.
            base -= (BYTES_PER_WEIGHT - 1 / 2) * engine.work.shape.quantisable
        # An engine that replaces another starts beside the idle learner.
        taken = CONTEXT + (budget.learner.idle + OVERHEAD) * budget.placement.shared
        memory = taken, engine.weights - base + engine.workspace
        starts[name] = engine, base, (spec, GPUS[card], *memory)

    for name, (engine, base, arguments) in starts.items():
        try:
            started = process(vllm_startup.start, *arguments)
        except Exception as error:
            problems[name] = repr(error)
            continue
        if started is None or not engine.is_vllm:
            assert (started is not None) == engine.is_vllm, name
        else:
            sequences = engine.cache / engine.sequence_bytes(engine.work.context)
            ratios = started.weights / base, started.sequences / sequences
            print(f"{name}: vLLM has {ratios[0]:.3f} of the weights, {ratios[1]:.3f} of the cache.")
            if not (0.98 < ratios[0] < 1.02 and 0.98 < ratios[1] < 1.2):
                problems[name] = ratios
    assert not problems
    assert {"3.5-4B on L4 or 4090, 24 GB", "small.yaml on NVIDIA L4"} < starts.keys()
