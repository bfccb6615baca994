#include "cublaslt/autotune.h"

#include <algorithm>

#include "runtime/timer.h"

namespace ltgemm {
namespace {

constexpr int kMinRounds = 3;
constexpr int kMaxRounds = 15;
constexpr float kBudgetMicroseconds = 50e3;
// After the minimum number of rounds, a candidate that takes this many times as long as the best is
// dropped.
constexpr float kDropRatio = 1.25;

// A power-limited product's best candidates are timed again under sustained load. These say how
// many at most, how much slower than the best they may be, and for how many rounds.
constexpr size_t kMaxFinalists = 6;
constexpr float kFinalistRatio = 1.08;
constexpr int kFinalRounds = 3;

// A candidate and its timings. `microseconds` is their median.
struct Trial {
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

std::vector<Work> Runs(const std::vector<Trial>& trials) {
  std::vector<Work> runs;
  for (const Trial& trial : trials) runs.push_back(trial.run);
  return runs;
}

void SortByTime(std::vector<Trial>& trials) {
  std::stable_sort(trials.begin(), trials.end(),
                   [](const Trial& a, const Trial& b) { return a.microseconds < b.microseconds; });
}

void DropSlowerThan(float ratio, std::vector<Trial>& ranked) {
  while (ranked.back().microseconds > ratio * ranked.front().microseconds) ranked.pop_back();
}

// Each round times every candidate once, so that drift in the clock speed favours none of them.
void RankWithColdCache(const Timer& timer, std::vector<Trial>& trials) {
  float spent = 0;
  for (int round = 0; round < kMaxRounds; ++round) {
    if (round >= kMinRounds) {
      DropSlowerThan(kDropRatio, trials);
      if (spent > kBudgetMicroseconds || trials.size() == 1) return;
    }
    const std::vector<float> times = timer.TimeCold(Runs(trials));
    for (size_t i = 0; i < trials.size(); ++i) {
      trials[i].samples.push_back(times[i]);
      trials[i].microseconds = Median(trials[i].samples);
      spent += times[i];
    }
    SortByTime(trials);
  }
}

void RankAtPowerLimit(const Timer& timer, std::vector<Trial>& trials) {
  DropSlowerThan(kFinalistRatio, trials);
  trials.resize(std::min(trials.size(), kMaxFinalists));
  if (trials.size() == 1) return;
  const auto samples = timer.TimeSustained(Runs(trials), trials[0].microseconds, kFinalRounds);
  // The clock speed dips now and then. The median keeps that from counting against whichever
  // candidate was running.
  for (size_t i = 0; i < trials.size(); ++i) trials[i].microseconds = Median(samples[i]);
  SortByTime(trials);
}

}  // namespace

std::optional<Candidate> FindFastest(Matmul& matmul, const std::vector<Candidate>& candidates,
                                     const Pointers& pointers, const HostScalars& host_scalars,
                                     CUstream stream) {
  // A product whose result overwrites c would accumulate into c on every run, so it is timed with a
  // temporary result.
  const bool in_place = pointers[kC] == pointers[kD];
  const ScratchMemory result(in_place ? ResultBytes(matmul.launch()) : 0, stream);
  if (in_place && !result.address()) return {};
  Pointers timed = pointers;
  if (in_place) timed[kD] = reinterpret_cast<void*>(result.address());

  // Run each candidate once to load its kernel, before the timer allocates its memory. A launch can
  // fail even though cuBLASLt's check passed. That is an error only if every candidate fails.
  std::vector<Trial> trials;
  for (const Candidate& candidate : candidates) {
    const Work run = [&] { matmul.Run(candidate.algorithm, timed, host_scalars, stream); };
    try {
      run();
      trials.push_back({candidate, run, {}, 0});
    } catch (const Failure&) {
      if (trials.empty() && &candidate == &candidates.back()) throw;
    }
  }

  const Timer timer(stream);
  RankWithColdCache(timer, trials);
  if (IsPowerLimited(matmul.launch())) RankAtPowerLimit(timer, trials);
  return trials.front().candidate;
}

}  // namespace ltgemm
