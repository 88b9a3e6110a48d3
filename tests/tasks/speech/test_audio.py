import json

import numpy as np
import pytest

from stillhouse.data.records import UnusableRow
from stillhouse.tasks.speech.audio import read_audio, windows
from tests import tiny
from tests.tasks.speech.whisper import CODECS, encoded, tone, write

INNER = slice(400, -400)  # a resampler rings at the ends


@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (44100, "stereo"), (48000, "7.1"), (16000, "stereo")])
def test_a_tone_is_the_same_signal_at_any_rate_and_channel_count(rate, layout):
    samples = read_audio(encoded(tone(rate=rate), rate=rate, layout=layout), 16000)
    assert samples.dtype == np.float32
    assert len(samples) == 8000
    np.testing.assert_allclose(samples[INNER], tone()[INNER], atol=1e-3)


def test_channels_are_averaged_and_high_tones_do_not_alias():
    both = np.stack([tone(440, rate=48000), tone(12000, rate=48000)], 1)
    samples = read_audio(encoded(both, rate=48000, layout="stereo"), 16000)
    np.testing.assert_allclose(samples[INNER], tone()[INNER] / 2, atol=1e-3)


@pytest.mark.parametrize("suffix", CODECS)
def test_every_codec_decodes_and_a_segment_is_its_part_of_the_whole(suffix, tmp_path):
    time = np.arange(6 * 48000) / 48000
    sweep = 0.5 * np.sin(2 * np.pi * (200 + 40 * time) * time)
    path = write(tmp_path / f"sweep{suffix}", sweep, rate=48000)
    whole = read_audio(path, 16000)
    assert np.corrcoef(whole[:96000], sweep[::3])[0, 1] > 0.99
    for offset in (0.5, 4.25):
        expected = whole[round(offset * 16000) :][:16000]
        # After a seek, samples can fall half a step apart: 0.05 on this sweep, where a whole step is 0.1.
        np.testing.assert_allclose(read_audio(path, 16000, offset, 1.0), expected, atol=0.05)


def test_joined_mp3_files_may_have_tags_between_them_and_change_rate():
    joined = b"".join(encoded(tone(seconds=1, rate=rate), ".mp3", rate) for rate in (44100, 22050))
    assert len(read_audio(joined, 16000)) / 16000 == pytest.approx(2, abs=0.25)


def test_a_flac_file_cut_in_half_is_refused():
    whole = encoded(tone(seconds=3), ".flac")
    with pytest.raises(UnusableRow, match="cannot be decoded"):
        read_audio(whole[: len(whole) // 2], 16000)


def test_a_playlist_is_not_followed(tmp_path):
    write(tmp_path / "other.wav")
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(UnusableRow, match="cannot be decoded"):
        read_audio(tmp_path / "list.wav", 16000)


@pytest.mark.skipif(not tiny.SHARED.is_dir(), reason="needs the real data sets")
def test_real_recordings_in_every_format_match_their_sources():
    folder = tiny.SHARED / "audio_formats"
    rows = list(map(json.loads, (folder / "manifest.jsonl").read_text().splitlines()))
    assert len(rows) == 8
    for row in rows:
        ours = read_audio(folder / row["audio"], 16000)
        source = read_audio(tiny.SHARED / "excerpts80" / "clips" / f"{row['source']}.mp3", 16000)
        length = min(len(ours), len(source))
        assert abs(len(ours) - len(source)) < 1600, row
        assert np.corrcoef(ours[:length], source[:length])[0, 1] > 0.85, row


def test_windows_end_in_pauses_and_lose_nothing():
    speech = np.random.default_rng(0).normal(0, 0.1, 700).astype(np.float32)
    samples = np.tile(np.concatenate([speech, np.zeros(50, np.float32)]), 9)
    cut = list(windows(np.array_split(samples, 5), 2000, rate=100))
    np.testing.assert_array_equal(np.concatenate(cut), samples)
    assert max(map(len, cut)) <= 2000
    assert not any(window[-10:].any() for window in cut)
    assert [len(window) for window in windows([samples[:2000]], 2000, rate=100)] == [2000]
