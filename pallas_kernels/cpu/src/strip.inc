// The one inner loop: some rows times a strip of 32 columns, summed in registers.
//
// Every sum runs over depth in order, whatever the tile's shape, so a row's result has the same
// bits in every batch.

// How many steps in depth share a 32-bit word of a panel.
template <typename Element>
constexpr int kPerWord = 4 / sizeof(Element);

// The type that the left-hand side must have.
template <typename Element>
using Operand = std::conditional_t<kHasBf16Dot, Element, float>;

template <typename Element>
INLINE int64_t panel_offset(int64_t depth, int64_t column) {
  constexpr int n = kPerWord<Element>;
  return (depth / n * kPanel + column) * n + depth % n;
}

// A stretch of a strip that is contiguous in memory. In bfloat16 its depth is even.
template <typename Element>
struct Segment {
  const Element* panels[2];
  int64_t depth;
  const Element* upcoming[2];  // Panels of the same size, to prefetch while these are read.
};

template <typename Element>
struct StripProduct {
  const Operand<Element>* left;  // [rows][left_stride]
  int64_t left_stride;
  const Segment<Element>* segments;
  int segment_count;
  float* out;  // [rows][out_stride], of which 32 columns are written
  int64_t out_stride;
  bool add_to_out;
};

constexpr int kPanelVectors = kPanel / kLanes;
// Such tiles take nearly every register, and the compiler needs help not to spill.
constexpr bool kHasTallTiles = kTileRows > 8;

// Adds one word of depth: sums[r][v] += left[r][0 or 0..1] * the panels' line at `offset`.
template <typename Element, int Rows, int Vectors>
INLINE void add_word(Floats (&sums)[Rows][Vectors], const Operand<Element>* left, int64_t stride,
                     const Element* const* panels, int64_t offset) {
  constexpr bool kIsBf16 = std::is_same_v<Element, bf16>;
  constexpr int kPasses = kIsBf16 && !kHasBf16Dot ? 2 : 1;
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    // Hiding this sum keeps the compiler from holding an offset for each row and each pass.
    const Operand<Element>* hidden = left + pass;
    if constexpr (kHasTallTiles) asm("" : "+r"(hidden));
    Words right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Element* line = panels[v / kPanelVectors] + offset;
      right[v] = load<Words>(line + v % kPanelVectors * kLanes * kPerWord<Element>);
      if (kPasses == 2) right[v] = pass == 0 ? right[v] << 16 : right[v] & 0xffff0000u;
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if constexpr (kIsBf16 && kHasBf16Dot) {
          sums[r][v] = bf16_dot(sums[r][v], load<uint32_t>(left + r * stride) + Words{}, right[v]);
        } else {
          const float value = kHasTallTiles ? hidden[r * stride] : left[r * stride + pass];
          sums[r][v] += splat(value) * (Floats)right[v];
        }
      }
    }
    // Makes the next pass load the line again; keeping it would spill a sum.
    asm volatile("" ::: "memory");
  }
}

template <typename Element, int Rows, int Panels>
INLINE void multiply_tile(const StripProduct<Element>& product, const Tile& tile, int first_panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t stride = product.left_stride, out_stride = product.out_stride;
  const Operand<Element>* left = product.left + tile.row * stride;
  float* out = product.out + tile.row * out_stride + first_panel * kPanel;

  const int64_t pace = tile.pace;
  Floats sums[Rows][kVectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      // A long prompt's output is not in this core's cache, and the next tile would wait for it.
      __builtin_prefetch(out + r * out_stride + v * kLanes, 1);
      sums[r][v] = product.add_to_out ? load<Floats>(out + r * out_stride + v * kLanes) : Floats{};
    }
  }
  for (int s = 0; s < product.segment_count; ++s) {
    const Segment<Element>& segment = product.segments[s];
    const Element* panels[Panels];
    const char* upcoming[Panels];
    const int64_t lines = segment.depth / kPerWord<Element>;
    UNROLL for (int p = 0; p < Panels; ++p) {
      panels[p] = segment.panels[first_panel + p];
      upcoming[p] = tile.own_part(segment.upcoming[first_panel + p], lines);
    }
    const int64_t end = segment.depth * kPanel;
    for (int64_t offset = 0; offset < end; offset += kPanel * kPerWord<Element>) {
      UNROLL for (int p = 0; p < Panels; ++p) prefetch(upcoming[p] += pace);
      add_word<Element>(sums, left, stride, panels, offset);
      left += kPerWord<Element>;
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

// Has the registers to itself, which it would not if it were inlined beside the other heights.
template <typename Element, int Rows>
__attribute__((noinline)) void multiply_tall_tile(const StripProduct<Element>& product,
                                                  const Tile& tile) {
  multiply_tile<Element, Rows, 2>(product, tile, 0);
}

// Picks the code for exactly the tile's rows, both panels wide if the registers allow.
template <typename Element, int Rows = kTileRows>
INLINE void multiply_rows(const StripProduct<Element>& product, const Tile& tile) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return multiply_rows<Element, Rows - 1>(product, tile);
  }
  if constexpr (kHasTallTiles) {
    multiply_tall_tile<Element, Rows>(product, tile);
  } else if constexpr (Rows <= kWideTileRows) {
    multiply_tile<Element, Rows, 2>(product, tile, 0);
  } else {
    for (int panel = 0; panel < 2; ++panel) multiply_tile<Element, Rows, 1>(product, tile, panel);
  }
}

template <typename Element>
__attribute__((noinline)) void multiply_strip(const StripProduct<Element>& product, int64_t rows) {
  for_each_tile(rows, kTileRows, [&](const Tile& tile) __attribute__((always_inline)) {
    multiply_rows(product, tile);
  });
}
