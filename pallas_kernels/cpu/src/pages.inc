// Pages of float32 or bfloat16 keys and values, which are multiplied in place.

// Softmax runs over blocks that start at multiples of this position, so that the result does not
// depend on how a prompt was cut into chunks.
constexpr int64_t kKvBlock = 256;

// One KV head of one sequence.
struct SequenceHead {
  const AttentionArgs& args;
  int64_t seq, head;

  int64_t page_index(int64_t position) const {
    const int64_t number = args.page_table[seq * args.pages_per_seq + position / args.page_size];
    return number * args.kv_heads + head;
  }
  int64_t position_of(int64_t token) const {
    return args.kv_lens[seq] - (args.query_starts[seq + 1] - token);
  }
};

template <typename Element>
struct PlainHead : SequenceHead {
  using Left = Operand<Element>;
  using Right = Element;

  Element* page(int64_t position) const {
    return static_cast<Element*>(args.pages) +
           page_index(position) * args.num_stored() * args.page_size * args.padded_dim;
  }
  // The panel with the keys of the 16 tokens around `position`.
  Element* key_panel(int64_t position) const {
    return page(position) + position % args.page_size / kPanel * kPanel * args.padded_dim;
  }
  // The part of that panel from `feature` on.
  const Element* key_features(int64_t position, int64_t feature, Element* /*buffer*/) const {
    return key_panel(position) + feature * kPanel;
  }
  // The panel with the first 16 features of the values, from the 16 tokens around `position` on.
  Element* value_panel(int64_t position) const {
    return page(position) + args.page_size * args.padded_dim +
           position % args.page_size / kPanel * kPanel * kPanel;
  }

  void store_token(int64_t position, const float* new_keys, const float* new_values) const {
    const int64_t slot = position % kPanel;
    Element *keys = key_panel(position), *values = value_panel(position);
    for (int64_t first = 0; first < args.padded_dim; first += kPanel) {
      Element key[kPanel] = {}, value[kPanel] = {};
      if (first + kPanel <= args.head_dim) {  // Apart, so that the compiler knows the count.
        narrow_all(new_keys + first, kPanel, key);
        narrow_all(new_values + first, kPanel, value);
      } else if (first < args.head_dim) {
        narrow_all(new_keys + first, args.head_dim - first, key);
        narrow_all(new_values + first, args.head_dim - first, value);
      }
      UNROLL for (int d = 0; d < kPanel; d += kPerWord<Element>) {
        std::memcpy(keys + first * kPanel + panel_offset<Element>(d, slot), key + d, 4);
      }
      if (args.is_latent) continue;
      Element* line =
          values + first * args.page_size + (slot - slot % kPerWord<Element>) * kPanel;
      if constexpr (kPerWord<Element> == 1) {
        std::memcpy(line, value, sizeof value);
      } else {
        // Values are multiplied a word at a time, so an even slot clears the other half's stale NaN.
        uint32_t words[kPanel];
        std::memcpy(words, line, sizeof words);
        const uint32_t kept = slot % 2 ? 0xffff : 0, shift = slot % 2 * 16;
        for (int d = 0; d < kPanel; ++d) words[d] = (words[d] & kept) | uint32_t{value[d]} << shift;
        std::memcpy(line, words, sizeof words);
      }
    }
  }

  // scores[rows][kKvBlock] = queries times the keys at [start, stop).
  void score_keys(const Left* queries, int64_t rows, int64_t start, int64_t stop,
                  float* scores) const {
    const int64_t dim = args.padded_dim;
    // Past the end there may be no page; any panel will do for scores that are masked.
    const auto panel = [&](int64_t position) { return key_panel(std::min(position, stop - 1)); };
    const Element *first = panel(start), *second = panel(start + kPanel);
    for (int64_t position = start; position < stop; position += kStrip) {
      const Segment<Element> keys{
          {first, second}, dim, {panel(position + kStrip), panel(position + kStrip + kPanel)}};
      first = keys.upcoming[0], second = keys.upcoming[1];
      multiply_strip<Element>({queries, dim, &keys, 1, scores + position - start, kKvBlock, false},
                              rows);
    }
  }

  void scale_weights(float*, int64_t, int64_t) const {}

  // sums[rows][padded_dim] += weights[rows][kKvBlock] times the values at [start, stop).
  void add_values(const Left* weights, int64_t rows, int64_t start, int64_t stop,
                  float* sums) const {
    const int64_t dim = args.padded_dim, panel_size = kPanel * args.page_size;
    Segment<Element> segments[kKvBlock / kPanel];
    const int count = ceil_div(stop - start, kPanel);
    const Element* panels[kKvBlock / kPanel];
    for (int s = 0; s < count; ++s) panels[s] = value_panel(start + s * kPanel);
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
};
