"""GPT-2, and the families that also keep their weights in Conv1D modules."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import Family, Naming


def _gpt2(model: Builder) -> None:
    root = model.root("transformer.", "wte")
    hidden = model.size("n_embd")
    inner = Size(model.config.size("n_inner", 4 * hidden.value), "n_inner or 4 n_embd", key="n_inner")
    model.tensor(f"{root}wpe.weight", model.config.size("n_positions"), hidden.value)
    model.norm(f"{root}ln_f", hidden.value, bias=True)
    for layer, _ in model.layers(f"{root}h", "n_layer"):
        model.projection(f"{layer}.attn.c_attn", hidden, Size(3 * hidden.value, "3 n_embd"), bias=True)
        model.projection(f"{layer}.attn.c_proj", hidden, hidden, bias=True)
        parts.mlp(model, f"{layer}.mlp", inner, ("c_fc", "c_proj"), bias=True, hidden=hidden)
        model.norm(f"{layer}.ln_1", hidden.value, bias=True)
        model.norm(f"{layer}.ln_2", hidden.value, bias=True)
    model.embedding_and_head(f"{root}wte", hidden)


_CONV1D = Naming(inputs_first=("c_attn", "q_attn", "c_proj", "c_fc"))
FAMILIES = (
    Family("gpt2", "GPT2", _gpt2, naming=_CONV1D),
    Family("openai-gpt", "OpenAIGPT", build=None, naming=_CONV1D),
    Family("imagegpt", "ImageGPT", build=None, naming=_CONV1D),
    Family("decision_transformer", "DecisionTransformer", build=None, naming=_CONV1D),
    Family("clvp", "Clvp", build=None, naming=_CONV1D),
)
