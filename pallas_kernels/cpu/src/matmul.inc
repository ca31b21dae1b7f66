// out = x times a packed weight.

template <typename Element>
const Operand<Element>* left_operand(const MatmulArgs& args) {
  if constexpr (std::is_same_v<Operand<Element>, float>) {
    return args.x;
  } else {
    thread_local std::vector<char> memory;
    bf16* narrowed = grow<bf16>(memory, args.rows * args.depth);
    for_each_row(args.rows, [&](int64_t row) {
      narrow_all(args.x + row * args.depth, args.depth, narrowed + row * args.depth);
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
  const int64_t ahead = kStrip * args.depth;
  const Segment<Element> whole{{panel, second}, args.depth, {panel + ahead, second + ahead}};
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
  const bool has_small_scales = args.coding.scales != Scales::kFloat32;
  const int64_t groups = depth / group_size;
  const int64_t group_lines = has_small_scales ? ceil_div(groups, 4) + 1 : groups;
  const int64_t panel_words = (code_lines + group_lines) * kPanel;
  for (int64_t start = 0; start < depth; start += kStretch) {
    const int64_t stop = std::min(depth, start + kStretch);
    for (int64_t from = start, group = start / group_size; from < stop; ++group) {
      const int64_t to = std::min(stop, (group + 1) * group_size);
      for (int p = 0; p < 2; ++p) {
        const auto* panel = static_cast<const uint32_t*>(args.weight) + (2 * strip + p) * panel_words;
        const uint32_t* words = panel + code_lines * kPanel;
        const uint32_t* group_line = words + (has_small_scales ? group / 4 : group) * kPanel;
        __builtin_prefetch(group_line + 2 * panel_words);
        float scales[kPanel];
        if (has_small_scales) {
          widen_scales(args.coding.scales, words, group_lines, group, scales);
          group_line = reinterpret_cast<const uint32_t*>(scales);
        }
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
  const Operand<Element>* left = left_operand<Element>(args);
  const bool is_plain = args.coding.codes == Codes::kNone;
  const auto multiply = is_plain ? multiply_plain<Element> : multiply_coded<Operand<Element>>;
  for_each_strip(args, sizeof *left, kTileRows, [&](int64_t strip, int64_t row, int64_t rows) {
    float* out = args.out + row * args.columns + strip * kStrip;
    multiply(args, strip, left + row * args.depth, out, rows);
  });
}
