"""A tone keeps its pitch through resampling and a filter, and shows it in a spectrogram."""

import torch
import torchaudio

tone = torch.sin(2 * torch.pi * 1000 * torch.arange(4800) / 48_000)
resampled = torchaudio.functional.resample(tone, 48_000, 16_000)
filtered = torchaudio.functional.lowpass_biquad(resampled, 16_000, 4000)
power = torchaudio.transforms.Spectrogram(n_fft=400)(filtered).sum(dim=1)
assert (len(resampled), power.argmax().item()) == (1600, 1000 * 400 // 16_000)
