#include "cublaslt/algorithms.h"

#include <algorithm>

#include "cublaslt/known_faults.h"

namespace ltgemm {
namespace {

constexpr int kMaxCandidates = 16;
// The ID shared by cuBLASLt's fast kernels for Hopper and later.
constexpr int32_t kHopperAlgorithm = 66;
constexpr double kFlopsToReachPowerLimit = 2e11;

// ---- Guards against cuBLASLt's known faults. Tuning files name the algorithms that come out of
// these, so changing a guard can invalidate their entries.

bool MayBeUnderMps() {
  int enabled = 1;  // Drivers before 12.3 cannot report it, so assume the worst.
  const CUresult status =
      Cuda().cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, CurrentDevice());
  return enabled || status != CUDA_SUCCESS;
}

// From cuBLAS 12.6.3, clusters of four or more thread blocks give wrong results when MPS (the
// Multi-Process Service) grants the process only part of the GPU.
bool HasUnsafeClusters(const Algorithm& algorithm) {
  const int64_t shape = GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
  const bool small = shape == CUBLASLT_CLUSTER_SHAPE_1x1x1 ||
                     shape == CUBLASLT_CLUSTER_SHAPE_2x1x1 || shape == CUBLASLT_CLUSTER_SHAPE_1x2x1;
  return GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_ID) == kHopperAlgorithm && !small &&
         HasFault("mps_clusters") && MayBeUnderMps();
}

// The fused ReLU of these algorithms turns NaN into 0. With split-K, the reduction kernel applies
// the ReLU instead, and it keeps NaN.
bool LosesNan(int32_t id, const Launch& launch) {
  const bool relu = launch.settings.epilogue & CUBLASLT_EPILOGUE_RELU;
  return relu && (id == 20 || id == 21 || id == 23 || id == 24) && HasFault("relu_nan");
}

// The split-K count nearest to `wanted` with which this algorithm gives correct results.
int32_t SafeSplits(int32_t id, int32_t wanted, const Launch& launch) {
  if (LosesNan(id, launch)) return std::max(wanted, 2);
  // FP8 kernels that split K can leave amax at 0.
  if (wanted > 1 && launch.Has(kAmax) && HasFault("split_amax")) return 1;
  // In cuBLAS 12.6.3 to 13.8.0, this algorithm can sum wrongly if the count does not divide K.
  if (id == kHopperAlgorithm && wanted > 1 && HasFault("uneven_split")) {
    while (launch.k % wanted != 0) --wanted;
  }
  return wanted;
}

// Changes the split-K count instead of dropping the algorithm, because for a large K the heuristic
// may suggest no other.
Algorithm WithSafeSplits(Algorithm algorithm, const Launch& launch) {
  const int32_t id = GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_ID);
  const int32_t wanted = GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  if (const int32_t splits = SafeSplits(id, wanted, launch); splits != wanted) {
    SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, splits);
    SetAttribute(
        algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME,
        splits > 1 ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE);
  }
  return algorithm;
}

// Whether cuBLASLt says that it does not support the request. Throws for any other error.
bool IsUnsupported(cublasStatus_t status, const char* action) {
  const bool unsupported = status == CUBLAS_STATUS_NOT_SUPPORTED ||
                           status == CUBLAS_STATUS_INVALID_VALUE ||
                           status == CUBLAS_STATUS_ARCH_MISMATCH;
  if (!unsupported) Check(status, action);
  return unsupported;
}

// Applies the guards and cuBLASLt's check, and adds the algorithm to the list unless it is already
// there. Returns whether it is usable.
bool AddIfUsable(const Algorithm& proposed, const Matmul& matmul, int64_t workspace_limit,
                 std::vector<Candidate>& list) {
  const Algorithm algorithm = WithSafeSplits(proposed, matmul.launch());
  cublasLtMatmulHeuristicResult_t checked;
  if (IsUnsupported(matmul.CheckAlgorithm(algorithm, &checked), "checking an algorithm") ||
      int64_t(checked.workspaceSize) > workspace_limit || HasUnsafeClusters(algorithm)) {
    return false;
  }
  const Configuration configuration = ConfigurationOf(algorithm);
  auto same = [&](const Candidate& c) { return ConfigurationOf(c.algorithm) == configuration; };
  if (std::none_of(list.begin(), list.end(), same)) {
    list.push_back({algorithm, int64_t(checked.workspaceSize)});
  }
  return true;
}

// ---- The algorithms that cuBLASLt's heuristic suggests.

Owned<cublasLtMatmulPreference_t> MakePreference(const Launch& launch, int64_t workspace_limit,
                                                 cublasLtReductionScheme_t reductions) {
  cublasLtMatmulPreference_t preference;
  Check(Lt().cublasLtMatmulPreferenceCreate(&preference), "creating a preference");
  Owned<cublasLtMatmulPreference_t> owned(preference, Lt().cublasLtMatmulPreferenceDestroy);
  auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    Check(Lt().cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
          "setting a preference");
  };
  auto alignment = [&](Slot slot) { return uint32_t(launch.operands[slot].alignment); };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(workspace_limit));
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(reductions));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(kW));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(kX));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(launch.Has(kC) ? kC : kD));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(kD));
  return owned;
}

Candidates AskHeuristic(const Matmul& matmul, int64_t workspace_limit,
                        cublasLtReductionScheme_t reductions) {
  const auto preference = MakePreference(matmul.launch(), workspace_limit, reductions);
  cublasLtMatmulHeuristicResult_t results[kMaxCandidates];
  int count = 0;
  const cublasStatus_t status =
      matmul.AskHeuristic(preference.get(), kMaxCandidates, results, &count);
  if (IsUnsupported(status, "asking the heuristic")) return {{}, status};

  std::vector<Candidate> list;
  for (int i = 0; i < count; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    AddIfUsable(results[i].algo, matmul, workspace_limit, list);
  }
  return {list, list.empty() ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS};
}

// ---- Further algorithms for power-limited products.

// The heuristic shrinks tiles until there are enough to occupy every multiprocessor. At the power
// limit an idle multiprocessor costs nothing, and the largest tile is fastest because it moves the
// least data. Tiles are listed largest first, and the first usable one is added.
constexpr struct {
  cublasLtClusterShape_t cluster;
  // The custom options that suit this cluster, without and with fast accumulation.
  int options[2][2];
  cublasLtMatmulTile_t tiles[5];
} kLargeTiles[] = {
    {CUBLASLT_CLUSTER_SHAPE_1x2x1,
     {{4, 6}, {0, 2}},
     {CUBLASLT_MATMUL_TILE_176x128, CUBLASLT_MATMUL_TILE_168x128, CUBLASLT_MATMUL_TILE_152x128,
      CUBLASLT_MATMUL_TILE_136x128, CUBLASLT_MATMUL_TILE_128x128}},
    {CUBLASLT_CLUSTER_SHAPE_2x1x1,
     {{5, 7}, {1, 3}},
     {CUBLASLT_MATMUL_TILE_128x176, CUBLASLT_MATMUL_TILE_128x168, CUBLASLT_MATMUL_TILE_128x152,
      CUBLASLT_MATMUL_TILE_128x136, CUBLASLT_MATMUL_TILE_128x128}},
};

void AddLargeTiles(const Matmul& matmul, int64_t workspace_limit, std::vector<Candidate>& list) {
  Algorithm algorithm = list.front().algorithm;
  if (GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_ID) != kHopperAlgorithm) return;
  for (const auto& [cluster, options, tiles] : kLargeTiles) {
    SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, cluster);
    for (int option : options[bool(matmul.launch().settings.fast_accumulation)]) {
      SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, option);
      for (cublasLtMatmulTile_t tile : tiles) {
        SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, tile);
        if (AddIfUsable(algorithm, matmul, workspace_limit, list)) break;
      }
    }
  }
}

}  // namespace

bool IsPowerLimited(const Launch& launch) {
  const cudaDataType_t type = launch.operands[kX].type->cuda;
  return (type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2) &&
         launch.Flops() >= kFlopsToReachPowerLimit &&
         DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9;
}

Candidates FindCandidates(const Matmul& matmul, int64_t workspace_limit) {
  // The other split-K reduction schemes keep partial sums in the result's type, where they round
  // and overflow.
  Candidates found = AskHeuristic(matmul, workspace_limit, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  if (found.list.empty())
    found = AskHeuristic(matmul, workspace_limit, CUBLASLT_REDUCTION_SCHEME_NONE);
  if (!found.list.empty() && IsPowerLimited(matmul.launch())) {
    AddLargeTiles(matmul, workspace_limit, found.list);
  }
  return found;
}

}  // namespace ltgemm
