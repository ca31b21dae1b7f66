// Ragged paged attention: stores the new keys and values, then reads the pages in place.

// Softmax runs over blocks that start at multiples of this position, so that the result does not
// depend on how a prompt was cut into chunks.
constexpr int64_t kKvBlock = 256;
constexpr int64_t kQueryRows = 48;

// One KV head of one sequence.
template <typename Element>
struct PagedHead {
  const AttentionArgs& args;
  int64_t seq, head;

  Element* page(int64_t position) const {
    const int64_t number = args.page_table[seq * args.pages_per_seq + position / args.page_size];
    return static_cast<Element*>(args.pages) +
           (number * args.kv_heads + head) * 2 * args.page_size * args.padded_dim;
  }
  // The panel with the keys of the 16 tokens around `position`.
  Element* key_panel(int64_t position) const {
    return page(position) + position % args.page_size / kPanel * kPanel * args.padded_dim;
  }
  // The panel with the first 16 features of the values, from the 16 tokens around `position` on.
  Element* value_panel(int64_t position) const {
    return page(position) + args.page_size * args.padded_dim +
           position % args.page_size / kPanel * kPanel * kPanel;
  }
  int64_t position_of(int64_t token) const {
    return args.kv_lens[seq] - (args.query_starts[seq + 1] - token);
  }
};

template <typename Element>
void store_new_tokens(const PagedHead<Element>& paged) {
  const AttentionArgs& args = paged.args;
  for (int64_t token = args.query_starts[paged.seq]; token < args.query_starts[paged.seq + 1];
       ++token) {
    const int64_t position = paged.position_of(token), slot = position % kPanel;
    const int64_t source = (token * args.kv_heads + paged.head) * args.head_dim;
    Element* keys = paged.key_panel(position);
    Element* values = paged.value_panel(position);
    for (int64_t d = 0; d < args.padded_dim; ++d) {
      const bool real = d < args.head_dim;
      keys[panel_offset<Element>(d, slot)] = narrow<Element>(real ? args.keys[source + d] : 0);
      Element* value =
          values + d / kPanel * kPanel * args.page_size + panel_offset<Element>(slot, d % kPanel);
      *value = narrow<Element>(real ? args.values[source + d] : 0);
      // Values are multiplied a word at a time, and the other half may hold a stale NaN.
      if (kPerWord<Element> == 2 && slot % 2 == 0) value[1] = 0;
    }
  }
}

// The running softmax of one query row.
struct Softmax {
  float top, sum;
};

// Turns `width` raw scores, of which [begin, end) are visible, into weights relative to the row's
// new maximum. Returns the factor by which the earlier blocks shrink.
INLINE float update_softmax(const AttentionArgs& args, float* scores, int width, int begin, int end,
                            Softmax& state) {
  const float scale = args.scale, cap = args.soft_cap;
  const bool all_visible = begin <= 0 && end >= width;
  Floats tops = splat(state.top);
  for (int i = 0; i < width; i += kLanes) {
    Floats score = load<Floats>(scores + i) * scale;
    if (cap > 0) score = cap * tanh_lanes(score / cap);
    if (!all_visible) {
      const Ints column = lane_numbers() + i;
      score = ((column >= begin) & (column < end)) ? score : splat(-kInfinity);
    }
    tops = score > tops ? score : tops;
    store(scores + i, score);
  }
  const float top = max_lanes(tops);
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats weight = exp_nonpositive(load<Floats>(scores + i) - top);
    sums += weight;
    store(scores + i, weight);
  }
  const float shrink = exp_nonpositive(splat(state.top - top))[0];
  state = {top, state.sum * shrink + sum_lanes(sums)};
  return shrink;
}

// scores[rows][kKvBlock] = queries times the keys at [start, stop).
template <typename Element>
void score_keys(const PagedHead<Element>& paged, const Operand<Element>* queries, int64_t rows,
                int64_t start, int64_t stop, float* scores) {
  const int64_t dim = paged.args.padded_dim;
  // Past the end there may be no page; any panel will do for scores that are masked.
  const auto panel = [&](int64_t position) { return paged.key_panel(std::min(position, stop - 1)); };
  const Element *first = panel(start), *second = panel(start + kPanel);
  for (int64_t position = start; position < stop; position += kStrip) {
    const Segment<Element> keys{
        {first, second}, dim, {panel(position + kStrip), panel(position + kStrip + kPanel)}};
    first = keys.upcoming[0], second = keys.upcoming[1];
    multiply_strip<Element>({queries, dim, &keys, 1, scores + position - start, kKvBlock, false},
                            rows);
  }
}

// sums[rows][padded_dim] += weights[rows][kKvBlock] times the values at [start, stop).
template <typename Element>
void add_values(const PagedHead<Element>& paged, const Operand<Element>* weights, int64_t rows,
                int64_t start, int64_t stop, float* sums) {
  const int64_t dim = paged.args.padded_dim, panel_size = kPanel * paged.args.page_size;
  Segment<Element> segments[kKvBlock / kPanel];
  const int count = ceil_div(stop - start, kPanel);
  const Element* panels[kKvBlock / kPanel];
  for (int s = 0; s < count; ++s) panels[s] = paged.value_panel(start + s * kPanel);
  for (int64_t feature = 0; feature < dim; feature += kStrip) {
    const int64_t offset = feature / kPanel * panel_size;
    for (int s = 0; s < count; ++s) {
      const int64_t tokens = std::min<int64_t>(kPanel, stop - start - s * kPanel);
      // Three pages on, or else at the start of the next strip of features.
      const int ahead = s + 3;
      const Element* panel = panels[s] + offset;
      const Element* upcoming = panels[ahead % count] + offset + (ahead >= count) * 2 * panel_size;
      segments[s] = {{panel, panel + panel_size},
                     round_up(tokens, kPerWord<Element>),
                     {upcoming, upcoming + panel_size}};
    }
    multiply_strip<Element>({weights, kKvBlock, segments, count, sums + feature, dim, true}, rows);
  }
}

// Attends for `tokens` consecutive tokens and the query heads of one KV head: a row for each pair.
template <typename Element>
void attend_tile(const PagedHead<Element>& paged, int64_t first_token, int64_t tokens) {
  using Left = Operand<Element>;
  const AttentionArgs& args = paged.args;
  const int64_t rows = tokens * args.group, dim = args.padded_dim;
  const auto offset_of = [&](int64_t row) {
    const int64_t token = first_token + row / args.group;
    return ((token * args.kv_heads + paged.head) * args.group + row % args.group) * args.head_dim;
  };

  thread_local std::vector<char> memory[5];
  Left* queries = grow<Left>(memory[0], rows * dim);
  float* sums = grow<float>(memory[1], rows * dim);
  float* scores = grow<float>(memory[2], rows * kKvBlock);
  Softmax* softmax = grow<Softmax>(memory[3], rows);
  constexpr bool kNarrows = !std::is_same_v<Left, float>;
  Left* weights =
      kNarrows ? grow<Left>(memory[4], rows * kKvBlock) : reinterpret_cast<Left*>(scores);
  std::memset(queries, 0, rows * dim * sizeof(Left));
  std::memset(sums, 0, rows * dim * sizeof(float));
  for (int64_t row = 0; row < rows; ++row) {
    narrow_all(args.queries + offset_of(row), args.head_dim, queries + row * dim);
    softmax[row] = {std::numeric_limits<float>::lowest(), 0};
  }

  const int64_t first_position = paged.position_of(first_token), end = first_position + tokens;
  int64_t start = std::max<int64_t>(0, first_position + 1 - args.window) / kPanel * kPanel;
  while (start < end) {
    const int64_t stop = std::min(end, (start / kKvBlock + 1) * kKvBlock);
    const int width = round_up(stop - start, kPanel);
    score_keys(paged, queries, rows, start, stop, scores);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t visible_end = first_position + row / args.group + 1 - start;
      const int64_t visible_begin = std::max<int64_t>(0, visible_end - args.window);
      float* row_scores = scores + row * kKvBlock;
      const float shrink =
          update_softmax(args, row_scores, width, visible_begin, visible_end, softmax[row]);
      if (kNarrows) narrow_all(row_scores, width, weights + row * kKvBlock);
      for (int64_t d = 0; d < dim; ++d) sums[row * dim + d] *= shrink;
    }
    add_values(paged, weights, rows, start, stop, sums);
    start = stop;
  }

  for (int64_t row = 0; row < rows; ++row) {
    float* out = args.out + offset_of(row);
    const float inverse = 1 / softmax[row].sum;
    for (int64_t d = 0; d < args.head_dim; ++d) out[d] = sums[row * dim + d] * inverse;
  }
}

template <typename Element>
void attention(const AttentionArgs& args) {
  parallel_for(args.seqs * args.kv_heads, [&](int64_t task) {
    store_new_tokens<Element>({args, task / args.kv_heads, task % args.kv_heads});
  });

  struct Tile {
    int64_t seq, head, first_token, tokens;
  };
  std::vector<Tile> tiles;
  const int64_t tile_tokens = std::max<int64_t>(1, kQueryRows / args.group);
  for (int64_t seq = 0; seq < args.seqs; ++seq) {
    const int64_t end = args.query_starts[seq + 1];
    // Head by head, so that consecutive tiles find the same keys in the cache.
    for (int64_t head = 0; head < args.kv_heads; ++head) {
      for (int64_t token = args.query_starts[seq]; token < end; token += tile_tokens) {
        tiles.push_back({seq, head, token, std::min(tile_tokens, end - token)});
      }
    }
  }
  parallel_for(tiles.size(), [&](int64_t task) {
    const Tile& tile = tiles[task];
    attend_tile<Element>({args, tile.seq, tile.head}, tile.first_token, tile.tokens);
  });
}
