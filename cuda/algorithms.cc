#include "algorithms.h"

#include <algorithm>
#include <cstring>

namespace ltgemm {
namespace {

constexpr int kMostCandidates = 16;
// The ID shared by cuBLASLt's fast kernels for Hopper and later.
constexpr int32_t kHopperAlgorithm = 66;

template <typename T>
T Config(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  T value;
  size_t written;
  Check(Lt().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof value,
                                                  &written),
        "reading an algorithm's configuration");
  return value;
}

void Configure(cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute,
               int32_t value) {
  Check(Lt().cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, sizeof value),
        "configuring an algorithm");
}

bool UnderMps() {
  // Drivers before 12.3 do not know the attribute, and leave the 0.
  int enabled = 0;
  Cuda().cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, CurrentDevice());
  return enabled;
}

bool HasSmallClusters(const Candidate& candidate) {
  const auto shape = Config<uint16_t>(candidate.algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
  return shape == CUBLASLT_CLUSTER_SHAPE_1x1x1 || shape == CUBLASLT_CLUSTER_SHAPE_2x1x1 ||
         shape == CUBLASLT_CLUSTER_SHAPE_1x2x1;
}

// The ReLU in these kernels turns NaN into 0. The kernel that sums a split K keeps it.
bool LosesNan(int32_t id, const Problem& problem) {
  const bool relu = problem.settings.epilogue & CUBLASLT_EPILOGUE_RELU;
  return relu && (id == 20 || id == 21 || id == 23 || id == 24);
}

// How many ways, as near to `wanted` as possible, this algorithm can split K and be right.
int32_t SafeSplits(int32_t id, int32_t wanted, const Problem& problem) {
  if (LosesNan(id, problem)) return std::max(wanted, 2);
  // FP8 kernels that split K can leave amax at 0.
  if (wanted > 1 && problem.Has(kAmax)) return 1;
  // cuBLAS 12.6.3 to 13.8.0 can sum wrongly when this algorithm splits K unevenly.
  while (id == kHopperAlgorithm && wanted > 1 && problem.k % wanted != 0) --wanted;
  return wanted;
}

// Changes the split rather than drop the algorithm: for a long K, the heuristic offers no other.
Candidate WithSafeSplits(cublasLtMatmulAlgo_t algorithm, const Problem& problem) {
  const auto id = Config<int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_ID);
  const auto wanted = Config<int32_t>(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  const int32_t splits = SafeSplits(id, wanted, problem);
  if (splits != wanted) {
    Configure(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, splits);
    Configure(algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
              splits > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE);
  }
  return {algorithm, 0, id, splits};
}

bool IsSafe(const Candidate& candidate) {
  // From 12.6.3, clusters of four or more blocks go wrong when MPS grants part of the GPU.
  return candidate.id != kHopperAlgorithm || !UnderMps() || HasSmallClusters(candidate);
}

bool Contains(const std::vector<Candidate>& list, const Candidate& candidate) {
  return std::any_of(list.begin(), list.end(), [&](const Candidate& other) {
    return std::memcmp(&other.algorithm, &candidate.algorithm, sizeof other.algorithm) == 0;
  });
}

Owned<cublasLtMatmulPreference_t> MakePreference(const Problem& problem, int64_t workspace_limit,
                                                 cublasLtReductionScheme_t reductions) {
  cublasLtMatmulPreference_t preference;
  Check(Lt().cublasLtMatmulPreferenceCreate(&preference), "creating a preference");
  Owned<cublasLtMatmulPreference_t> owned(preference, Lt().cublasLtMatmulPreferenceDestroy);
  auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    Check(Lt().cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
          "setting a preference");
  };
  auto alignment = [&](Slot slot) { return uint32_t(problem.operands[slot].alignment); };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(workspace_limit));
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(reductions));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(kW));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(kX));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(problem.Has(kC) ? kC : kD));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(kD));
  return owned;
}

Candidates Ask(const Matmul& matmul, int64_t workspace_limit,
               cublasLtReductionScheme_t reductions) {
  const auto preference = MakePreference(matmul.problem(), workspace_limit, reductions);
  cublasLtMatmulHeuristicResult_t results[kMostCandidates];
  int count = 0;
  const cublasStatus_t status =
      matmul.AskHeuristic(preference.get(), kMostCandidates, results, &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
      status == CUBLAS_STATUS_ARCH_MISMATCH) {
    return {{}, status};
  }
  Check(status, "asking the heuristic");

  std::vector<Candidate> list;
  for (int i = 0; i < count; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    Candidate candidate = WithSafeSplits(results[i].algo, matmul.problem());
    cublasLtMatmulHeuristicResult_t checked;
    if (matmul.CheckAlgorithm(candidate.algorithm, &checked) != CUBLAS_STATUS_SUCCESS) continue;
    candidate.workspace_bytes = checked.workspaceSize;
    if (candidate.workspace_bytes > workspace_limit) continue;
    if (IsSafe(candidate) && !Contains(list, candidate)) list.push_back(candidate);
  }
  return {list, list.empty() ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS};
}

}  // namespace

Candidates FindCandidates(const Matmul& matmul, int64_t workspace_limit) {
  // The other schemes keep partial sums in the result's type, where they round and overflow.
  Candidates found = Ask(matmul, workspace_limit, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  return found.list.empty() ? Ask(matmul, workspace_limit, CUBLASLT_REDUCTION_SCHEME_NONE) : found;
}

}  // namespace ltgemm
