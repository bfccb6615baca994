#include "cublaslt/algorithms.h"

#include <algorithm>

#include "cublaslt/known_faults.h"

namespace ltgemm {
namespace {

constexpr int kMostCandidates = 16;
// The ID shared by cuBLASLt's fast kernels for Hopper and later.
constexpr int32_t kHopperAlgorithm = 66;
constexpr double kFlopsToReachPowerLimit = 2e11;

// ---- Guards.

bool MayBeUnderMps() {
  int enabled = 1;  // Drivers before 12.3 cannot tell.
  const CUresult status =
      Cuda().cuDeviceGetAttribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, CurrentDevice());
  return enabled || status != CUDA_SUCCESS;
}

// From 12.6.3, clusters of four or more blocks go wrong when MPS grants part of the GPU.
bool HasUnsafeClusters(const Algorithm& algorithm) {
  const int64_t shape = GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID);
  const bool small = shape == CUBLASLT_CLUSTER_SHAPE_1x1x1 ||
                     shape == CUBLASLT_CLUSTER_SHAPE_2x1x1 || shape == CUBLASLT_CLUSTER_SHAPE_1x2x1;
  return GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_ID) == kHopperAlgorithm && !small &&
         HasFault("mps_clusters") && MayBeUnderMps();
}

// The ReLU in these kernels turns NaN into 0. The kernel that sums a split K keeps it.
bool LosesNan(int32_t id, const Launch& launch) {
  const bool relu = launch.settings.epilogue & CUBLASLT_EPILOGUE_RELU;
  return relu && (id == 20 || id == 21 || id == 23 || id == 24) && HasFault("relu_nan");
}

// How many ways, as near to `wanted` as possible, this algorithm can split K and be right.
int32_t SafeSplits(int32_t id, int32_t wanted, const Launch& launch) {
  if (LosesNan(id, launch)) return std::max(wanted, 2);
  // FP8 kernels that split K can leave amax at 0.
  if (wanted > 1 && launch.Has(kAmax) && HasFault("split_amax")) return 1;
  // cuBLAS 12.6.3 to 13.8.0 can sum wrongly when this algorithm splits K unevenly.
  if (id == kHopperAlgorithm && wanted > 1 && HasFault("uneven_split")) {
    while (launch.k % wanted != 0) --wanted;
  }
  return wanted;
}

// Changes the split rather than drop the algorithm: for a long K, the heuristic offers no other.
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

// Throws if the status is neither success nor a refusal.
bool IsRefusal(cublasStatus_t status, const char* action) {
  const bool refused = status == CUBLAS_STATUS_NOT_SUPPORTED ||
                       status == CUBLAS_STATUS_INVALID_VALUE ||
                       status == CUBLAS_STATUS_ARCH_MISMATCH;
  if (!refused) Check(status, action);
  return refused;
}

// Adds the algorithm to the list unless it is there. Returns whether it may run.
bool Admit(const Algorithm& proposed, const Matmul& matmul, int64_t workspace_limit,
           std::vector<Candidate>& list) {
  const Algorithm algorithm = WithSafeSplits(proposed, matmul.launch());
  cublasLtMatmulHeuristicResult_t checked;
  if (IsRefusal(matmul.CheckAlgorithm(algorithm, &checked), "checking an algorithm") ||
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

// ---- The heuristic's picks.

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

Candidates Ask(const Matmul& matmul, int64_t workspace_limit,
               cublasLtReductionScheme_t reductions) {
  const auto preference = MakePreference(matmul.launch(), workspace_limit, reductions);
  cublasLtMatmulHeuristicResult_t results[kMostCandidates];
  int count = 0;
  const cublasStatus_t status =
      matmul.AskHeuristic(preference.get(), kMostCandidates, results, &count);
  if (IsRefusal(status, "asking the heuristic")) return {{}, status};

  std::vector<Candidate> list;
  for (int i = 0; i < count; ++i) {
    if (results[i].state != CUBLAS_STATUS_SUCCESS) continue;
    Admit(results[i].algo, matmul, workspace_limit, list);
  }
  return {list, list.empty() ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS};
}

// ---- Our own picks.

// The heuristic narrows tiles until they fill every multiprocessor. At the power limit an idle one
// costs nothing, and the widest tile wins because it moves the least data.
constexpr struct {
  cublasLtClusterShape_t cluster;
  int options[2][2];  // Those that suit this cluster, with precise and with fast accumulation.
  cublasLtMatmulTile_t tiles[5];
} kWideTiles[] = {
    {CUBLASLT_CLUSTER_SHAPE_1x2x1,
     {{4, 6}, {0, 2}},
     {CUBLASLT_MATMUL_TILE_176x128, CUBLASLT_MATMUL_TILE_168x128, CUBLASLT_MATMUL_TILE_152x128,
      CUBLASLT_MATMUL_TILE_136x128, CUBLASLT_MATMUL_TILE_128x128}},
    {CUBLASLT_CLUSTER_SHAPE_2x1x1,
     {{5, 7}, {1, 3}},
     {CUBLASLT_MATMUL_TILE_128x176, CUBLASLT_MATMUL_TILE_128x168, CUBLASLT_MATMUL_TILE_128x152,
      CUBLASLT_MATMUL_TILE_128x136, CUBLASLT_MATMUL_TILE_128x128}},
};

void AddWideTiles(const Matmul& matmul, int64_t workspace_limit, std::vector<Candidate>& list) {
  Algorithm algorithm = list.front().algorithm;
  if (GetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_ID) != kHopperAlgorithm) return;
  for (const auto& [cluster, options, tiles] : kWideTiles) {
    SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, cluster);
    for (int option : options[bool(matmul.launch().settings.fast_accumulation)]) {
      SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, option);
      for (cublasLtMatmulTile_t tile : tiles) {
        SetAttribute(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, tile);
        if (Admit(algorithm, matmul, workspace_limit, list)) break;
      }
    }
  }
}

}  // namespace

bool IsBoundByPower(const Launch& launch) {
  const cudaDataType_t type = launch.operands[kX].type->cuda;
  return (type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2) &&
         launch.Flops() >= kFlopsToReachPowerLimit &&
         DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == 9;
}

Candidates FindCandidates(const Matmul& matmul, int64_t workspace_limit) {
  // The other schemes keep partial sums in the result's type, where they round and overflow.
  Candidates found = Ask(matmul, workspace_limit, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  if (found.list.empty()) found = Ask(matmul, workspace_limit, CUBLASLT_REDUCTION_SCHEME_NONE);
  if (!found.list.empty() && IsBoundByPower(matmul.launch())) {
    AddWideTiles(matmul, workspace_limit, found.list);
  }
  return found;
}

}  // namespace ltgemm
