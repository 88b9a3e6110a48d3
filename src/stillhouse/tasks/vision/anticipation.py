"""Scores accident anticipation by clip: average precision and time to accident (Chan et al. 2016).

A clip raises an alarm at its first window whose probability reaches the threshold. Only windows before the accident
count. The time to accident runs from that window's end, and is a mean over the accidents that raise an alarm.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stillhouse.tasks.vision.scoring import Metrics, average_precision

THRESHOLD, RECALL = 0.5, 0.8


@dataclass
class Window:
    clip: Hashable
    lead: float | None  # seconds from its end to the accident; None in a clip without one
    probability: float


def score_clips(windows: Sequence[Window]) -> Metrics:
    """A metric that these clips cannot give is left out: without a normal clip, any ranking would be perfect."""
    clips: dict[Hashable, list[Window]] = defaultdict(list)
    for window in windows:
        clips[window.clip].append(window)
    accidents = [clip for clip in clips.values() if clip[0].lead is not None]
    normal = [_peak(clip) for clip in clips.values() if clip[0].lead is None]
    peaks = sorted(map(_peak, accidents), reverse=True)

    metrics: Metrics = {"count": len(clips), "accidents": len(accidents)}
    if normal:
        metrics["false_alarm_rate"] = fmean(peak >= THRESHOLD for peak in normal)
    if not accidents:
        return metrics
    if normal:
        metrics["average_precision"] = average_precision([True] * len(peaks) + [False] * len(normal), peaks + normal)
        metrics["baseline_average_precision"] = len(accidents) / len(clips)
    metrics["recall"] = fmean(peak >= THRESHOLD for peak in peaks)
    # Each accident's peak is the highest threshold at one level of recall.
    leads = np.array([_leads(clip, [THRESHOLD, 0.0, *peaks]) for clip in accidents])  # [accidents, thresholds]
    if metrics["recall"]:
        metrics["time_to_accident"] = float(np.nanmean(leads[:, 0]))
    by_recall = np.nanmean(leads[:, 2:], 0)
    return metrics | {
        "mean_time_to_accident": float(by_recall.mean()),
        "time_to_accident_at_80_recall": float(by_recall[math.ceil(round(RECALL * len(peaks), 6)) - 1]),
        "baseline_time_to_accident": float(leads[:, 1].mean()),  # of an alarm that is always on
    }


def _peak(clip: Sequence[Window]) -> float:
    return max(window.probability for window in clip)


def _leads(clip: Sequence[Window], thresholds: Sequence[float]) -> np.ndarray:
    """[thresholds] the seconds from the alarm to the accident, or NaN where there is no alarm."""
    in_order = sorted(clip, key=lambda window: -(window.lead or 0.0))
    highest_yet = np.maximum.accumulate([window.probability for window in in_order])
    return np.array([*(window.lead for window in in_order), math.nan])[highest_yet.searchsorted(thresholds)]
