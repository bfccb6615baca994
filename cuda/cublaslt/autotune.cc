#include "cublaslt/autotune.h"

#include <algorithm>

#include "runtime/timer.h"

namespace ltgemm {
namespace {

constexpr int kFewestRounds = 3;
constexpr int kMostRounds = 15;
constexpr float kBudgetMicroseconds = 50e3;
// After the fewest rounds, a candidate this many times slower than the best is timed no further.
constexpr float kHopeless = 1.25;

// At the power limit: how many are timed again, how far behind they may be, and how often.
constexpr size_t kMostFinalists = 6;
constexpr float kWithinReach = 1.08;
constexpr int kFinalRounds = 3;

struct Runner {
  Candidate candidate;
  Work run;
  std::vector<float> samples;
  float microseconds;
};

size_t ResultBytes(const Launch& launch) {
  const Launch::Operand& d = launch.operands[kD];
  return ((launch.batch - 1) * d.batch_stride + launch.m * d.row_length) * d.type->bytes;
}

float Median(std::vector<float> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[(samples.size() - 1) / 2];
}

std::vector<Work> Runs(const std::vector<Runner>& runners) {
  std::vector<Work> runs;
  for (const Runner& runner : runners) runs.push_back(runner.run);
  return runs;
}

void Rank(std::vector<Runner>& runners) {
  std::stable_sort(runners.begin(), runners.end(), [](const Runner& a, const Runner& b) {
    return a.microseconds < b.microseconds;
  });
}

void DropSlowerThan(float ratio, std::vector<Runner>& ranked) {
  while (ranked.back().microseconds > ratio * ranked.front().microseconds) ranked.pop_back();
}

// Candidates take turns, so that a drifting clock favours none.
void RaceCold(const Timer& timer, std::vector<Runner>& runners) {
  float spent = 0;
  for (int round = 0; round < kMostRounds; ++round) {
    if (round >= kFewestRounds) {
      DropSlowerThan(kHopeless, runners);
      if (spent > kBudgetMicroseconds || runners.size() == 1) return;
    }
    const std::vector<float> times = timer.Cold(Runs(runners));
    for (size_t i = 0; i < runners.size(); ++i) {
      runners[i].samples.push_back(times[i]);
      runners[i].microseconds = Median(runners[i].samples);
      spent += times[i];
    }
    Rank(runners);
  }
}

void RaceAtPowerLimit(const Timer& timer, std::vector<Runner>& runners) {
  DropSlowerThan(kWithinReach, runners);
  runners.resize(std::min(runners.size(), kMostFinalists));
  if (runners.size() == 1) return;
  const auto samples = timer.Sustained(Runs(runners), runners[0].microseconds, kFinalRounds);
  // The clock dips now and then, which must not count against the one whose turn it is.
  for (size_t i = 0; i < runners.size(); ++i) runners[i].microseconds = Median(samples[i]);
  Rank(runners);
}

}  // namespace

std::optional<Candidate> FindFastest(Matmul& matmul, const std::vector<Candidate>& candidates,
                                     const Pointers& pointers, const HostScalars& host_scalars,
                                     CUstream stream) {
  // A product in place would add to its own c on every run, so it is timed on another result.
  const bool in_place = pointers[kC] == pointers[kD];
  const Scratch result(in_place ? ResultBytes(matmul.launch()) : 0, stream);
  if (in_place && !result.address()) return {};
  Pointers timed = pointers;
  if (in_place) timed[kD] = reinterpret_cast<void*>(result.address());

  // A first launch loads the kernel, before the timer takes its memory. cuBLASLt's check does not
  // promise that it succeeds, and one candidate that runs is enough.
  std::vector<Runner> runners;
  for (const Candidate& candidate : candidates) {
    const Work run = [&] { matmul.Run(candidate.algorithm, timed, host_scalars, stream); };
    try {
      run();
      runners.push_back({candidate, run, {}, 0});
    } catch (const Failure&) {
      if (runners.empty() && &candidate == &candidates.back()) throw;
    }
  }

  const Timer timer(stream);
  RaceCold(timer, runners);
  if (IsBoundByPower(matmul.launch())) RaceAtPowerLimit(timer, runners);
  return runners.front().candidate;
}

}  // namespace ltgemm
