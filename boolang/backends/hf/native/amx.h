/* Tiles on Intel's matrix unit, AMX. Its registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7
 * weights. It multiplies bfloat16 by bfloat16, so each float32 input comes in parts.
 */
#define PARTS 3 /* add up to it exactly. Two would move log-probabilities by nearly 0.001. */

#ifdef __AMX_TILE__
#define AMX_ROWS 32 /* it reads and writes whole registers of 16, so arrays have spare rows */
#define MEMORY_FENCE() __asm__ volatile("" ::: "memory") /* GCC's intrinsics declare no access */

typedef struct {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
} AmxShapes;

static AmxShapes amx_shapes(void) {
    AmxShapes shapes;
    __asm__ volatile("sttilecfg %0" : "=m"(shapes));
    return shapes;
}

static void set_amx_shapes(AmxShapes shapes) { __asm__ volatile("ldtilecfg %0" ::"m"(shapes)); }

static void configure_amx(i64 rows) {
    AmxShapes shapes = {{1}};
    for (int i = 0; i < 8; i++) shapes.bytes[i] = 64, shapes.rows[i] = i < 6 ? MIN(rows, 16) : 16;
    set_amx_shapes(shapes);
}

#define AMX_SUMS(action, sums)                                                               \
    do {                                                                                     \
        action(0, sums[0], 4 * PANEL); action(1, sums[0] + 1, 4 * PANEL);                    \
        if (is_tall) { action(2, sums[16], 4 * PANEL); action(3, sums[16] + 1, 4 * PANEL); } \
    } while (0)
#define AMX_ZERO(i, ...) _tile_zero(i)
#define AMX_PRODUCTS(add, x)                                                             \
    do {                                                                                 \
        _tile_loadd(4, x, SLICE); add(0, 4, 6); add(1, 4, 7);                            \
        if (is_tall) { _tile_loadd(5, x + 16 * SLICE, SLICE); add(2, 5, 6); add(3, 5, 7); } \
    } while (0)

INLINE void sum_with_amx(const Tile *tile, int type) {
    const int is_tall = tile->rows > 16, size = weight_bytes(type);
    MEMORY_FENCE();
    if (type == INT8) AMX_SUMS(AMX_ZERO, tile->sums);
    else AMX_SUMS(_tile_loadd, tile->sums);
    for (i64 k = 0; k < tile->terms; k += 64 / size) {
        const char *weights = tile->weights + k * PANEL * size, *x = tile->x + k * size;
        for (i64 line = 0; line < 64 / size * tile->pace; line += 128)
            fetch(tile, tile->ahead + k * tile->pace + line, 128);
        _tile_loadd(6, weights, 4 * PANEL);
        _tile_loadd(7, weights + 64, 4 * PANEL);
        if (type == INT8) AMX_PRODUCTS(_tile_dpbssd, x);
        else UNROLLED for (int p = 0; p < PARTS; p++)
            AMX_PRODUCTS(_tile_dpbf16ps, x + p * tile->part_bytes);
    }
    _Alignas(64) ints sums[AMX_ROWS][2];
    if (type == INT8) AMX_SUMS(_tile_stored, sums);
    else AMX_SUMS(_tile_stored, tile->sums);
    MEMORY_FENCE();
    const Tile own = *tile;
    for (i64 r = 0; type == INT8 && r < own.rows; r++)
        add_scaled(&own, r, 0, sums[r][0]), add_scaled(&own, r, 1, sums[r][1]);
}

NOT_INLINE void amx_tile(const Tile *tile, i64 type) {
    if (type == INT8) sum_with_amx(tile, INT8);
    else sum_with_amx(tile, BFLOAT16);
}
#else
#define AMX_ROWS 1
#endif
