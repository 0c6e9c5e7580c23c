"""Model files: Hugging Face directories, PEFT adapters, PyTorch state dicts, and GGUF."""

from minigpt.formats.atomic_write import remove_temp_files, write_atomically
from minigpt.formats.custom_module import CustomModel, ModuleFactory, load_custom_model
from minigpt.formats.export import export_model, save_model
from minigpt.formats.huggingface import MODEL_FILENAMES, save_hf_checkpoint
from minigpt.formats.loader import load_tokenizer, open_model
from minigpt.formats.model_checkpoint import ModelCheckpoint
from minigpt.formats.safetensors_io import TensorFile, write_tensors
from minigpt.formats.weight_mapping import count_parameters_by_component

__all__ = [
    "MODEL_FILENAMES",
    "CustomModel",
    "ModelCheckpoint",
    "ModuleFactory",
    "TensorFile",
    "count_parameters_by_component",
    "export_model",
    "load_custom_model",
    "load_tokenizer",
    "open_model",
    "remove_temp_files",
    "save_hf_checkpoint",
    "save_model",
    "write_atomically",
    "write_tensors",
]
