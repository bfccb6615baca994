#include "cublaslt/profile.h"

#include <algorithm>

#include "runtime/timer.h"

namespace ltgemm {
namespace {

constexpr int kColdRounds = 20, kSustainedRounds = 3;
constexpr float kBudgetMicroseconds = 2e6;

struct Chunk {
  Matmul matmul;
  int64_t first_row;
  std::vector<Candidate> candidates;
};

std::vector<Chunk> Prepare(const Call& call) {
  Validate(call);
  std::vector<Chunk> chunks;
  ForEachChunk(call, [&](const Launch& launch, int64_t first_row) {
    Matmul matmul(launch, call.pointers);
    auto candidates = FindCandidates(matmul, call.settings.workspace_limit).list;
    chunks.push_back({std::move(matmul), first_row, std::move(candidates)});
  });
  return chunks;
}

// One index selects the algorithm for every chunk of rows, and the last chunk can have fewer
// candidates than the others.
std::vector<Candidate> CommonCandidates(const std::vector<Chunk>& chunks) {
  std::vector<Candidate> common = chunks.front().candidates;
  for (const Chunk& chunk : chunks) {
    common.resize(std::min(common.size(), chunk.candidates.size()));
    for (size_t i = 0; i < common.size(); ++i) {
      int64_t& bytes = common[i].workspace_bytes;
      bytes = std::max(bytes, chunk.candidates[i].workspace_bytes);
    }
  }
  return common;
}

}  // namespace

std::vector<Candidate> ListCandidates(const Call& call) { return CommonCandidates(Prepare(call)); }

std::vector<std::vector<float>> TimeCandidates(const Call& call) {
  std::vector<Chunk> chunks = Prepare(call);
  const auto stream = MakeStream();
  std::vector<Work> runs;
  for (size_t i = 0, count = CommonCandidates(chunks).size(); i < count; ++i) {
    runs.push_back([&, i] {
      for (auto& [matmul, first_row, candidates] : chunks) {
        for (int64_t index = 0; index < CountLaunches(call); ++index) {
          matmul.Run(candidates[i].algorithm, PointersOfLaunch(call, index, first_row),
                     call.host_scalars, stream.get());
        }
      }
    });
  }

  const Timer timer(stream.get());
  timer.TimeCold(runs);  // The first run loads the kernels, so its times are discarded.
  if (IsPowerLimited(chunks.front().matmul.launch())) {
    return timer.TimeSustained(runs, timer.TimeCold(runs).at(0), kSustainedRounds);
  }
  std::vector<std::vector<float>> samples(runs.size());
  float spent = 0;
  for (int round = 0; round < kColdRounds && spent < kBudgetMicroseconds; ++round) {
    const std::vector<float> times = timer.TimeCold(runs);
    for (size_t i = 0; i < runs.size(); ++i) {
      samples[i].push_back(times[i]);
      spent += times[i];
    }
  }
  return samples;
}

}  // namespace ltgemm
