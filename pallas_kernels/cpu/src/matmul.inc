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

template <typename Element>
void matmul(const MatmulArgs& args) {
  if (args.rows == 0) return;
  const Operand<Element>* left = left_operand<Element>(args);
  const int64_t depth = args.depth;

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
      const Element* panel = static_cast<const Element*>(args.weight) + strip * kStrip * depth;
      const Element* second = panel + kPanel * depth;
      constexpr int64_t kAhead = kPrefetchBytes / sizeof(Element);
      const Segment<Element> whole{{panel, second}, depth, {panel + kAhead, second + kAhead}};
      float* out = args.out + row * args.columns + strip * kStrip;
      multiply_strip<Element>({left + row * depth, depth, &whole, 1, out, args.columns, false},
                              std::min(block_rows, args.rows - row));
    }
  });
}
