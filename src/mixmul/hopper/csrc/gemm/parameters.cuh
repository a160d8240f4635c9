// What one instance of the GEMM kernel is compiled for. traits.py gives the values.
enum Fusion { READY, QUANTIZE_BLOCKS, QUANTIZE_ROWS };

// ---- Types
PARAMETER(Type, WEIGHT);
PARAMETER(Type, INPUT);  // of the tokens, as the MMA reads them
PARAMETER(bool, INPUT_E8M0);
PARAMETER(Type, SOURCE);    // of x, if it comes in floats
PARAMETER(Fusion, FUSION);  // whether the token warps quantise it
PARAMETER(Type, OUT);

// ---- The problem
PARAMETER(int, K_BLOCK);      // elements of K in one stage
PARAMETER(int, PANEL_BYTES);  // of one K block of 64 weight rows
PARAMETER(bool, GROUPED);     // each group, or expert, has its own number of rows
PARAMETER(bool, GATE_UP);     // a layer's first GEMM: it gathers its tokens, and applies ACTIVATION
PARAMETER(bool, GATED);       // panels of gate rows alternate with the panels of their up rows
PARAMETER(ActivationFunction, ACTIVATION);
PARAMETER(bool, REQUANTIZE);     // the epilogue quantises its result, with a scale for every 128
PARAMETER(bool, BLOCK_SCALES);   // each K block's sums are multiplied by their tokens' scales
PARAMETER(bool, ROW_SCALES);     // the weights have a float32 scale for each row, in the plain order
PARAMETER(bool, SQUARE_BLOCKS);  // the weights have a scale for each 128x128
PARAMETER(bool, STRADDLING);     // an up panel may lie in two such blocks
PARAMETER(bool, PROMOTE);        // each K block's sums move from the tensor core to float32

// ---- The tile
PARAMETER(int, TILE_M);     // tokens
PARAMETER(int, TILE_N);     // weight rows
PARAMETER(int, PANELS);     // TILE_N / 64
PARAMETER(int, SLIVER);     // TILE_N % 64: rows of one more panel, which it shares with other tiles
PARAMETER(bool, SWAP_AB);   // weights are the MMA's rows, and tokens its columns
PARAMETER(int, MMA_TILES);  // for each warpgroup
PARAMETER(int, SPLIT_K);    // CTAs of a cluster that share K
PARAMETER(int, MULTICAST);  // CTAs of a cluster that share weights
PARAMETER(int, BAND);       // chunks of tokens that meet the same weights in turn

// ---- The CTA
PARAMETER(int, WARPGROUPS);          // consumers, which multiply
PARAMETER(int, PRODUCER_GROUPS);     // warpgroups that load
PARAMETER(int, CONSUMER_REGISTERS);  // for each thread
PARAMETER(int, PRODUCER_REGISTERS);  // or 0, if all keep what they were launched with
PARAMETER(bool, HALF_SM);            // it leaves half of the registers for a CTA of the next kernel
PARAMETER(int, SHARED_BYTES);
PARAMETER(int, STAGES);
PARAMETER(int, TILE_SLOTS);  // tiles that the producers may know ahead

// ---- Loads and stores
PARAMETER(bool, TMA_TOKENS);      // else they are gathered by cp.async
PARAMETER(int, STORE_BUFFERS);    // staging pieces for each warpgroup; with none, results leave from registers
PARAMETER(bool, TMA_STORE);       // else staged results leave row by row
PARAMETER(int, TMA_STORE_ROWS);   // of a box
PARAMETER(int, STORE_WARPS);      // producer warps that start the TMA stores
PARAMETER(bool, FRAGMENT_ORDER);  // down's rows leave from registers, in the order of moe/final_sum.cuh
PARAMETER(bool, FUSED_SUM);       // down also does the layer's final sum
