"""Fourier transforms against NumPy's, and the mel filter bank against ONNX Runtime's."""

import numpy as np
import pytest

import tensorkiln as tk
from models import assert_agrees, f32, i64, load, normal, one_node, parse


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


@pytest.mark.parametrize("length", [None, 1, 4, 5, 16, 45, 64, 263, 4500])
@pytest.mark.parametrize(
    ("transform", "parts", "inverse", "onesided"),
    [
        (np.fft.fft, 1, 0, 0),
        (np.fft.fft, 2, 0, 0),
        (np.fft.ifft, 2, 1, 0),
        (np.fft.rfft, 1, 0, 1),
        (np.fft.irfft, 2, 1, 1),
    ],
)
def test_dft(transform, parts, inverse, onesided, length):
    x = normal(2, 7, 3, parts).astype(np.float64)
    model, feed = one_node("DFT", [x], [length and i64(length), i64(1)], 20, inverse=inverse, onesided=onesided)
    np.testing.assert_allclose(as_complex(load(model)(feed)["y0"]), transform(as_complex(x), length, 1), atol=1e-13)


def test_a_length_that_is_chosen_at_run_time():
    model = tk.compile(parse("(float[2, n, 2] x) => (y) { y = DFT(x) }", 20))
    for length in (1, 6, 128, 129, 256, 301, 512, 2048, 30_011):
        x = normal(2, length, 2)
        assert_near(as_complex(model(x)), np.fft.fft(as_complex(x)))


def assert_near(y, expected):
    """A fast transform errs by a few roundings of the result's usual size, whatever the length."""
    assert y.shape == expected.shape
    assert abs(y - expected).max() < 3e-6 * np.sqrt(np.mean(abs(expected) ** 2))


KINDS = {
    np.fft.fft: (2, ""),
    np.fft.ifft: (2, "<inverse=1>"),
    np.fft.rfft: (1, "<onesided=1>"),
    np.fft.irfft: (2, "<inverse=1, onesided=1>"),
}


@pytest.mark.parametrize(
    ("transform", "shape", "axis", "length"),
    [
        (np.fft.fft, (19, 120), 1, 120),
        (np.fft.ifft, (2, 77, 21), 1, 77),
        (np.fft.rfft, (3, 100), 1, 104),
        (np.fft.irfft, (17, 65), 1, 128),
        (np.fft.rfft, (2, 8192), 1, 8192),
        (np.fft.irfft, (2, 132), 1, 263),
    ],
    ids=["mixed radices", "down columns", "padded", "to real", "in two steps", "prime"],
)
def test_compiled_transforms(transform, shape, axis, length):
    parts, attributes = KINDS[transform]
    sizes = ", ".join(map(str, ("batch", *shape[1:], parts)))
    text = f"(float[{sizes}] x) => (y) {{ y = DFT{attributes}(x, length, axis) }}"
    x = normal(*shape, parts)
    y = tk.compile(parse(text, 20, length=i64(length), axis=i64(axis)), threads=2)(x)
    assert_near(as_complex(y), transform(as_complex(x.astype(float)), length, axis))
    if transform is np.fft.rfft:
        assert not y[:, [0, -1], 1].any()


def test_a_spectrogram_of_any_duration():
    window = np.hanning(400).astype(np.float32)
    model = tk.compile(parse("(float[1, n, 1] x) => (y) { y = STFT(x, step, window) }", step=160, window=window))
    for samples in (400, 1234):
        x = normal(1, samples, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, 1)[:, ::160]
        np.testing.assert_allclose(as_complex(model(x)), np.fft.rfft(frames * window), atol=1e-4)
    with pytest.raises(tk.InputError, match="shorter than a frame"):
        model(normal(1, 399, 1))


@pytest.mark.parametrize(("bands", "length", "low", "high"), [(80, 400, 0, 8000), (13, 1024, 300, 3400)])
def test_mel_filters(bands, length, low, high):
    constants = [i64(bands), i64(length), i64(16000), f32(low), f32(high)]
    assert_agrees(*one_node("MelWeightMatrix", [], constants))


def test_a_real_signal_may_lack_its_last_axis_and_its_highest_frequency_is_real():
    model, feed = one_node("STFT", [normal(2, 40)], [i64(5), None, i64(20)], 17)
    spectrum, frames = as_complex(load(model)(feed)["y0"]), np.lib.stride_tricks.sliding_window_view(feed["x0"], 20, 1)
    np.testing.assert_allclose(spectrum, np.fft.rfft(frames[:, ::5]), atol=1e-5)
    assert not spectrum[..., -1].imag.any()


def test_a_tiny_addend_keeps_the_phase_of_a_flat_signal_finite():
    """The remedy that docs/numerics.md gives for a bin that is exactly zero."""
    model = parse(
        """(float[b, 20, 1] x) => (y) {
            s = STFT(x, hop, window)
            real, imaginary = Split<axis=3, num_outputs=2>(s)
            divisor = Add(real, tiny)
            slope = Div(imaginary, divisor)
            y = Atan(slope)
        }""",
        20,
        hop=i64(5),
        window=np.float32(np.hanning(21)[:-1]),
        tiny=np.float32(1e-20),
    )
    levels = np.linspace(0, 0.2, 200, dtype=np.float32)
    assert np.isfinite(tk.compile(model)(levels[:, None, None].repeat(20, 1))).all()
