// Finds out whether two ranks' cores, and not their link, limit the rate. Only then does a piece
// arrive sooner whole than in fragments.
//
// Lockstep can halve the rate of any other link, so it must win clearly. The trials are so short
// that busy cores leave some of them undisturbed.
#pragma once

#include "mpi/probe.hpp"
#include "mpi/transport.hpp"

namespace pytorch_mpi {

// Both ranks must call it with the same `speeds`, and get the same answer.
inline bool is_lockstep_faster(Probe probe, Handshake& handshake, MpiTransport& transport,
                               const Speeds& speeds) {
  constexpr double kLeastLead = 1.2;
  // Whole pieces need a wider window than TCP begins with, so they get several series of trials.
  constexpr int kSeries = 6, kTrials = 12;
  // A nap would cost them all that they gain.
  constexpr Duration kSpin{2};

  const auto rate_with = [&](int links) {
    transport.fragment_for(links);
    // Two, since a rank that starts late finds much of the first one there.
    constexpr size_t kPiece = kLargestPieceInLockstep;
    return 2 * kPiece / (probe.time(kPiece, kSpin) + probe.time(kPiece, kSpin));
  };
  const auto upper_quartile = [](std::vector<double> rates) {
    std::sort(rates.rbegin(), rates.rend());
    return rates[rates.size() / 4];
  };
  for (int series = 0; series < kSeries; ++series) {
    std::vector<double> whole, in_fragments;
    for (int trial = 0; trial < kTrials; ++trial) {
      whole.push_back(rate_with(0));
      in_fragments.push_back(rate_with(speeds.links));
    }
    // Busy cores can spoil a whole series of fragments.
    const double to_beat = std::max(speeds.rate, upper_quartile(in_fragments));
    const auto wins = handshake.exchange_values<char>(upper_quartile(whole) > kLeastLead * to_beat);
    if (wins[0] && wins[1]) return true;
  }
  return false;
}

}  // namespace pytorch_mpi
