// out = x times a packed weight.

// A task's rows of x stay in the second-level cache while the weight streams past them.
constexpr int64_t kRowBlockBytes = 256 << 10;
// Enough tasks that a thread which loses its core for a moment delays little.
constexpr int64_t kTasksPerThread = 16;
constexpr int64_t kPrefetchBytes = 1024;

template <typename Element>
const Operand<Element>* left_operand(const MatmulArgs& args) {
  if constexpr (std::is_same_v<Operand<Element>, float>) {
    return args.x;
  } else {
    thread_local std::vector<char> memory;
    bf16* narrowed = grow<bf16>(memory, args.rows * args.depth);
    constexpr int64_t kRowsPerTask = 16;
    parallel_for(ceil_div(args.rows, kRowsPerTask), [&](int64_t task) {
      const int64_t start = task * kRowsPerTask * args.depth;
      const int64_t rows = std::min(kRowsPerTask, args.rows - task * kRowsPerTask);
      narrow_all(args.x + start, rows * args.depth, narrowed + start);
    });
    return narrowed;
  }
}

// out[rows][columns], of which 32 are written, = left[rows][depth] times one strip of the weight.
template <typename Element>
void multiply_plain(const MatmulArgs& args, int64_t strip, const Operand<Element>* left, float* out,
                    int64_t rows) {
  const Element* panel = static_cast<const Element*>(args.weight) + strip * kStrip * args.depth;
  const Element* second = panel + kPanel * args.depth;
  constexpr int64_t kAhead = kPrefetchBytes / sizeof(Element);
  const Segment<Element> whole{{panel, second}, args.depth, {panel + kAhead, second + kAhead}};
  multiply_strip<Element>({left, args.depth, &whole, 1, out, args.columns, false}, rows);
}

// The same for a quantized weight, which is widened in stretches that fit the first-level cache.
template <typename Left>
void multiply_coded(const MatmulArgs& args, int64_t strip, const Left* left, float* out,
                    int64_t rows) {
  constexpr int64_t kStretch = 512 / sizeof(Left);
  alignas(64) Left wide[2][kStretch * kPanel];
  const int64_t depth = args.depth, group_size = args.coding.group_size;
  const int64_t fields = 32 / bits_of(args.coding.codes), code_lines = depth / fields;
  const int64_t panel_words = (code_lines + depth / group_size) * kPanel;
  for (int64_t start = 0; start < depth; start += kStretch) {
    const int64_t stop = std::min(depth, start + kStretch);
    for (int64_t from = start, group = start / group_size; from < stop; ++group) {
      const int64_t to = std::min(stop, (group + 1) * group_size);
      for (int p = 0; p < 2; ++p) {
        const auto* panel = static_cast<const uint32_t*>(args.weight) + (2 * strip + p) * panel_words;
        const uint32_t* group_line = panel + (code_lines + group) * kPanel;
        __builtin_prefetch(group_line + 2 * panel_words);
        widen(args.coding, panel + from / fields * kPanel, group_line, (to - from) / fields,
              wide[p] + (from - start) * kPanel);
      }
      from = to;
    }
    const Segment<Left> stretch{{wide[0], wide[1]}, stop - start, {wide[0], wide[1]}};
    multiply_strip<Left>({left + start, depth, &stretch, 1, out, args.columns, start > 0}, rows);
  }
}

template <typename Element>
void matmul(const MatmulArgs& args) {
  if (args.rows == 0) return;
  const Operand<Element>* left = left_operand<Element>(args);
  const int64_t depth = args.depth;
  const bool is_plain = args.coding.codes == Codes::kNone;
  const auto multiply = is_plain ? multiply_plain<Element> : multiply_coded<Operand<Element>>;

  const int64_t rows_in_cache = kRowBlockBytes / (depth * sizeof(Operand<Element>));
  const int64_t row_blocks = ceil_div(args.rows, std::max<int64_t>(rows_in_cache, 48));
  const int64_t block_rows = round_up(ceil_div(args.rows, row_blocks), kTileRows);
  const int64_t strips = args.columns / kStrip;
  const int64_t task_strips = std::clamp<int64_t>(
      strips * row_blocks / (kTasksPerThread * thread_count()), 1, 16);
  const int64_t column_blocks = ceil_div(strips, task_strips);

  parallel_for(ceil_div(args.rows, block_rows) * column_blocks, [&](int64_t task) {
    const int64_t row = task / column_blocks * block_rows;
    const int64_t first = task % column_blocks * task_strips;
    for (int64_t strip = first; strip < std::min(first + task_strips, strips); ++strip) {
      multiply(args, strip, left + row * depth, args.out + row * args.columns + strip * kStrip,
               std::min(block_rows, args.rows - row));
    }
  });
}
