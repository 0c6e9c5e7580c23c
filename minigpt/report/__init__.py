"""Self-contained HTML pages: the report of a training run, and the comparison of several."""

from minigpt.report.attention_maps import AttentionMaps, compute_attention_maps
from minigpt.report.charts import LossPoint
from minigpt.report.comparison import Comparison, RunSummary, write_comparison
from minigpt.report.html import Answer, Report, write_report
from minigpt.report.memorization import MemorizationStats, measure_memorization

__all__ = [
    "Answer",
    "AttentionMaps",
    "Comparison",
    "LossPoint",
    "MemorizationStats",
    "Report",
    "RunSummary",
    "compute_attention_maps",
    "measure_memorization",
    "write_comparison",
    "write_report",
]
