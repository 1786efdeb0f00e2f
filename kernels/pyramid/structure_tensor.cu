// Structure tensor features. CPU implementation: backends/numpy/pyramid/.
//
// In the first pass, a thread sums the tensors and harmonics of one cell at a time. In the second,
// it combines 2 x 2 cells into a window.
//
// Macros: those of pyramid.cuh; PART_WORD_COUNT; CELL_WORD_COUNT; BLOCK_SIZE, the maximum.
#include "common/common.cuh"
#include "pyramid/pyramid.cuh"

static_assert(CELL_SIZE == 4, "a cell must start at a PixelQuad");

// The sums for one weight. Each component has them for the magnitude, then for the energy.
enum HarmonicSum { WEIGHT, COS2, SIN2, COS4, SIN4, SUMS_PER_WEIGHT };
enum WindowSum {
  COUNT,
  COHERENCE,
  SQUARED_COHERENCE,
  LOG_ENERGY,
  SQUARED_LOG_ENERGY,
  ENERGY,
  COHERENT_ENERGY,
  WINDOW_SUM_COUNT
};

struct Tensor {
  float energy, real, imaginary;

  __device__ void add(const Tensor& other) {
    energy += other.energy, real += other.real, imaginary += other.imaginary;
  }
};

struct Cell {
  Tensor tensors[COMPONENT_COUNT];
  float count;
};

struct TensorPart {
  float harmonic_sums[WARP];
  double window_sums[WARP];
};
static_assert(sizeof(Cell) == 4 * CELL_WORD_COUNT, "CELL_WORD_COUNT is inconsistent");
static_assert(sizeof(TensorPart) == 4 * PART_WORD_COUNT, "PART_WORD_COUNT is inconsistent");

// Returns the number of cells along a side of `size` pixels, which has size - 2 neighborhoods.
__device__ __forceinline__ int count_cells(int size) { return (size + CELL_SIZE - 3) / CELL_SIZE; }

// Adds a neighborhood to `cell_tensor`, and to those of its component's `sums` that the cell's
// tensor does not provide.
__device__ __forceinline__ void add_neighborhood(const Neighborhood& neighborhood,
                                                 Tensor& cell_tensor, float* sums) {
  const float gx = neighborhood.compute_gx(), gy = neighborhood.compute_gy();
  const float energy = neighborhood.compute_energy(), inverse_magnitude = rsqrtf(energy);
  const float real = (gx - gy) * (gx + gy), imaginary = 2 * gx * gy;
  cell_tensor.add({energy, real, imaginary});
  const float cos2 = real * inverse_magnitude, sin2 = imaginary * inverse_magnitude;
  const float cos4 = fmaf(cos2, cos2, -sin2 * sin2), sin4 = 2 * cos2 * sin2;
  sums[WEIGHT] += energy * inverse_magnitude;
  sums[COS2] += cos2, sums[SIN2] += sin2;
  sums[COS4] += cos4 * inverse_magnitude, sums[SIN4] += sin4 * inverse_magnitude;
  sums[SUMS_PER_WEIGHT + COS4] += cos4, sums[SUMS_PER_WEIGHT + SIN4] += sin4;
}

// The CELL_SIZE + 2 pixels of one row that a cell reads. Those outside the level are unspecified.
struct CellRow {
  Pixel pixels[CELL_SIZE + 2];

  __device__ CellRow(const Level& level, int row, int left) {
    const PixelQuad* quads = reinterpret_cast<const PixelQuad*>(
        level.pixels + (min(row, level.height - 1) * level.get_pitch() + left));
    const PixelQuad first = quads[0], second = quads[left + CELL_SIZE < level.width];
#pragma unroll
    for (int x = 0; x < CELL_SIZE + 2; ++x) pixels[x] = (x < 4 ? first : second).pixels[x % 4];
  }
};

__device__ __forceinline__ void accumulate_cells(const Level& level, int part_index) {
  const u32 lane = threadIdx.x % WARP, cells_per_row = count_cells(level.width);
  const PartRange range(count_cells(level.height) * cells_per_row, part_index, level.part_count);
  float sums[WARP] = {};
  for (int index = range.begin + lane; index < range.end; index += WARP) {
    const int top = index / cells_per_row * CELL_SIZE, left = index % cells_per_row * CELL_SIZE;
    Cell cell = {};
#pragma unroll 1
    for (int row = top; row < min(top + CELL_SIZE, level.height - 2); ++row) {
      const CellRow upper(level, row, left), middle(level, row + 1, left);
      const CellRow lower(level, row + 2, left);
#pragma unroll
      for (int x = 0; x < CELL_SIZE; ++x) {
        const auto get_neighborhood = [&](int component) {
          return Neighborhood(upper.pixels + x, middle.pixels + x, lower.pixels + x, component);
        };
        if (left + x >= level.width - 2 || !get_neighborhood(0).is_valid()) continue;
        cell.count += 1;
#pragma unroll
        for (int i = 0; i < COMPONENT_COUNT; ++i)
          add_neighborhood(get_neighborhood(i), cell.tensors[i], sums + 2 * i * SUMS_PER_WEIGHT);
      }
    }
    reinterpret_cast<Cell*>(level.cells)[index] = cell;
#pragma unroll
    for (int i = 0; i < COMPONENT_COUNT; ++i) {
      float* energy_sums = sums + (2 * i + 1) * SUMS_PER_WEIGHT;
      energy_sums[WEIGHT] += cell.tensors[i].energy;
      energy_sums[COS2] += cell.tensors[i].real, energy_sums[SIN2] += cell.tensors[i].imaginary;
    }
  }
  reinterpret_cast<TensorPart*>(level.parts)[part_index].harmonic_sums[lane] =
      reduce_transposed<WARP>(sums);
}

__device__ __forceinline__ void accumulate_windows(const Level& level, int part_index) {
  const u32 lane = threadIdx.x % WARP;
  const u32 row_count = count_cells(level.height), column_count = count_cells(level.width);
  const PartRange range((row_count + 1) * (column_count + 1), part_index, level.part_count);
  double sums[WARP] = {};
  for (int index = range.begin + lane; index < range.end; index += WARP) {
    Cell window = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const u32 row = index / (column_count + 1) - corner / 2;
      const u32 column = index % (column_count + 1) - corner % 2;
      if (row >= row_count || column >= column_count) continue;
      const Cell& cell = reinterpret_cast<const Cell*>(level.cells)[row * column_count + column];
      window.count += cell.count;
#pragma unroll
      for (int i = 0; i < COMPONENT_COUNT; ++i) window.tensors[i].add(cell.tensors[i]);
    }
    if (window.count == 0) continue;
    const double count = window.count;
    const float inverse_count = 1 / window.count;
#pragma unroll
    for (int i = 0; i < COMPONENT_COUNT; ++i) {
      const Tensor& tensor = window.tensors[i];
      const float energy = fmaf(window.count, float(WINDOW_ENERGY_OFFSET), tensor.energy);
      const float modulus = sqrtf(tensor.real * tensor.real + tensor.imaginary * tensor.imaginary);
      const double coherence = __fdividef(modulus, energy);
      const double log_energy = logf(energy * inverse_count);
      double* totals = sums + i * WINDOW_SUM_COUNT;
      totals[COUNT] += count;
      totals[COHERENCE] += count * coherence;
      totals[SQUARED_COHERENCE] += count * coherence * coherence;
      totals[LOG_ENERGY] += count * log_energy;
      totals[SQUARED_LOG_ENERGY] += count * log_energy * log_energy;
      totals[ENERGY] += energy, totals[COHERENT_ENERGY] += modulus;
    }
  }
  reinterpret_cast<TensorPart*>(level.parts)[part_index].window_sums[lane] =
      range.begin < range.end ? reduce_transposed<WARP>(sums) : 0;
}

__device__ __forceinline__ float compute_std(double count, double sum, double sum_of_squares) {
  return sqrtf(fmaxf(count * sum_of_squares - sum * sum, 0)) / float(count);
}

struct TensorStatistics {
  static constexpr int PASS_COUNT = 2;
  static constexpr int FEATURE_COUNT = TENSOR_FEATURE_COUNT * COMPONENT_COUNT;

  __device__ __forceinline__ static void accumulate_part(int pass, const Level& level,
                                                         int part_index) {
    if (pass == 0)
      accumulate_cells(level, part_index);
    else
      accumulate_windows(level, part_index);
  }

  // Each lane merges one sum of each kind. Then lane i writes the features of component i.
  __device__ __forceinline__ static void write_features(const Level& level, float* features) {
    const int lane = threadIdx.x % WARP, component = min(lane, COMPONENT_COUNT - 1);
    const TensorPart* parts = reinterpret_cast<const TensorPart*>(level.parts);
    double harmonic_sum = 0, window_sum = 0;
    for (int i = 0; i < level.part_count; ++i)
      harmonic_sum += parts[i].harmonic_sums[lane], window_sum += parts[i].window_sums[lane];
    float harmonics[2][SUMS_PER_WEIGHT];
    double windows[WINDOW_SUM_COUNT];
#pragma unroll
    for (int i = 0; i < 2 * SUMS_PER_WEIGHT; ++i)
      harmonics[i / SUMS_PER_WEIGHT][i % SUMS_PER_WEIGHT] =
          __shfl_sync(ALL_LANES, float(harmonic_sum), component * 2 * SUMS_PER_WEIGHT + i);
#pragma unroll
    for (int i = 0; i < WINDOW_SUM_COUNT; ++i)
      windows[i] = __shfl_sync(ALL_LANES, window_sum, component * WINDOW_SUM_COUNT + i);
    if (lane != component) return;

    // Without a neighborhood, every feature is 0 / 0.
    features += component * TENSOR_FEATURE_COUNT;
    features[0] = float(windows[COHERENCE]) / float(windows[COUNT]);
    features[1] = compute_std(windows[COUNT], windows[COHERENCE], windows[SQUARED_COHERENCE]);
    features[2] = float(windows[COHERENT_ENERGY]) / float(windows[ENERGY]);
    features[3] = compute_std(windows[COUNT], windows[LOG_ENERGY], windows[SQUARED_LOG_ENERGY]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* sums = harmonics[i / 2];
      const float real = sums[i % 2 ? COS4 : COS2] / sums[WEIGHT];
      const float imaginary = sums[i % 2 ? SIN4 : SIN2] / sums[WEIGHT];
      features[4 + i] = sqrtf(sqrtf(real * real + imaginary * imaginary) + float(HARMONIC_OFFSET));
      if (i < 2) features[8 + 2 * i] = real, features[9 + 2 * i] = imaginary;
    }
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 2)
    compute_structure_tensor(PYRAMID_PARAMETERS) {
  run_pyramid_stages<TensorStatistics>(PYRAMID_ARGUMENTS);
}
