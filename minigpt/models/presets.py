"""Named model sizes, for any architecture."""

from dataclasses import dataclass, replace
from typing import Any

from minigpt.errors import MinigptError
from minigpt.models.base import ModelConfig
from minigpt.models.registry import get_architecture
from minigpt.validation import format_option, validate_int


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A model shape for any vocabulary, and the defaults of a run that trains it."""

    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    steps: int = 2500
    arch: str = "gpt2"
    tie_word_embeddings: bool = True
    fields_by_model_type: frozendict[str, frozendict[str, Any]] = frozendict()

    def create_config(
        self,
        model_type: str,
        vocab_size: int,
        *,
        layers: int | None = None,
        heads: int | None = None,
        width: int | None = None,
        context: int | None = None,
    ) -> ModelConfig:
        """Return the config of a `model_type` model. A size that is None is the preset's."""
        overrides = {"layers": layers, "heads": heads, "width": width, "context": context}
        shape = {
            name: getattr(self, name) if size is None else validate_int(name, size, minimum=1)
            for name, size in overrides.items()
        }
        if shape["width"] % shape["heads"]:
            raise MinigptError(
                f"{format_option('width', shape['width'])} is not divisible by "
                f"{format_option('heads', shape['heads'])}; change one of them"
            )
        config = get_architecture(model_type).config_from_shape(vocab_size, **shape)
        fields = self.fields_by_model_type.get(model_type, frozendict())
        return replace(config, tie_word_embeddings=self.tie_word_embeddings, **fields)


PRESETS = frozendict(
    mini=Preset(layers=4, heads=4, width=96, context=64, batch_size=32),
    small=Preset(layers=4, heads=4, width=128, context=256, batch_size=8, steps=1600, arch="llama"),
    tinygpt=Preset(
        layers=5,
        heads=4,
        width=128,
        context=128,
        batch_size=32,
        tie_word_embeddings=False,
        fields_by_model_type=frozendict(gpt2=frozendict(activation_function="gelu")),
    ),
    gpt2=Preset(layers=12, heads=12, width=768, context=1024, batch_size=4),
)
