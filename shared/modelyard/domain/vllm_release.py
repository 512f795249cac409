"""What the pinned release of vLLM takes. `make vllm-facts` writes this from its source."""

from typing import NamedTuple


class Method(NamedTuple):
    least_capability: float
    dtypes: tuple[str, ...]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VERSION = "0.35.0"

OWN_ARCHITECTURES = _names("""
    AfmoeForCausalLM AliceAIForCausalLM Alpamayo2Super ApertusForCausalLM AudioFlamingo3ForConditionalGeneration
    BagelForConditionalGeneration BailingMoeForCausalLM BailingMoeV2ForCausalLM BailingMoeV2_5ForCausalLM
    BailingMoeV3ForCausalLM BailingMoeV3VLForConditionalGeneration BeamForCausalLM BeeForConditionalGeneration
    BertForSequenceClassification Blip2ForConditionalGeneration BloomForCausalLM CanaryForConditionalGeneration
    ChatGLMForConditionalGeneration ChatGLMModel Cohere2ForCausalLM Cohere2MoeForCausalLM
    Cohere2VisionForConditionalGeneration CohereAsrForConditionalGeneration CohereCompassForConditionalGeneration
    CohereForCausalLM Cosmos3EdgeForConditionalGeneration Cosmos3ForConditionalGeneration D3ForSequenceClassification
    DeciLMForCausalLM DeepseekForCausalLM DeepseekOCR2ForCausalLM DeepseekOCRForCausalLM DeepseekV2ForCausalLM
    DeepseekV32ForCausalLM DeepseekV3ForCausalLM DeepseekV41ForCausalLM DeepseekV4ForCausalLM
    DeepseekV4ForConditionalGeneration DeepseekVLV2ForCausalLM DiffusionGemmaForBlockDiffusion DomynEdgeForCausalLM
    DoryForCausalLM Dots3NoteForCausalLM DotsOCRForCausalLM Eagle2_5_VLForConditionalGeneration Ernie4_5_MoeForCausalLM
    Ernie4_5_VLMoeForConditionalGeneration Exaone4ForCausalLM Exaone4_5_ForConditionalGeneration ExaoneMoEForCausalLM
    ExaoneMoeForCausalLM FalconForCausalLM FalconH1ForCausalLM FireRedASR2ForConditionalGeneration FlintForCausalLM
    FunASRForConditionalGeneration FunAudioChatForConditionalGeneration GLM4VForCausalLM GPT2ForSequenceClassification
    GPT2LMHeadModel Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma3nForCausalLM
    Gemma3nForConditionalGeneration Gemma4ForCausalLM Gemma4ForConditionalGeneration
    Gemma4UnifiedForConditionalGeneration Glm4ForCausalLM Glm4MoeForCausalLM Glm4MoeLiteForCausalLM
    Glm4vForConditionalGeneration Glm4vMoeForConditionalGeneration Glm5NextForCausalLM Glm5NextForConditionalGeneration
    GlmAsrForConditionalGeneration GlmMoeDsaForCausalLM GlmOcrForConditionalGeneration GptOssForCausalLM
    Granite4VisionForConditionalGeneration GraniteForCausalLM GraniteMoeForCausalLM GraniteMoeHybridForCausalLM
    GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM GraniteSWAForCausalLM GraniteSpeechForConditionalGeneration
    GraniteSpeechPlusForConditionalGeneration GteForSequenceClassification GteNewForSequenceClassification
    H2OVLChatModel HCXVisionV2ForCausalLM HYV3ForCausalLM HYV4FlashForCausalLM HYV4FlashVLForConditionalGeneration
    HYV4ForCausalLM HYV4VLForConditionalGeneration HfMoondream HrmTextForCausalLM HyperCLOVAXForCausalLM
    IQuestLoopCoderForCausalLM Idefics3ForConditionalGeneration Inkling2ForConditionalGeneration
    Inkling2LoopForConditionalGeneration InklingForCausalLM InklingForConditionalGeneration InternLM2ForCausalLM
    InternS1ForConditionalGeneration InternS1ProForConditionalGeneration InternS2MobiusForConditionalGeneration
    InternS2PreviewForConditionalGeneration InternVLChatModel InternVLForConditionalGeneration
    IsaacForConditionalGeneration JinaVLForRanking K2HorizonForCausalLM KananaVForConditionalGeneration
    KimiK25ForConditionalGeneration KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration KimiLinearForCausalLM
    KimiVLForConditionalGeneration LagunaForCausalLM Lfm2ForCausalLM Lfm2MoeForCausalLM Lfm2VlForConditionalGeneration
    Lfm3AudioForConditionalGeneration Lfm3ForCausalLM Lfm3OmniForConditionalGeneration Lfm3VlForConditionalGeneration
    LightOnOCRForConditionalGeneration Llama4ForCausalLM Llama4ForConditionalGeneration
    LlamaBidirectionalForSequenceClassification LlamaNemotronVLForSequenceClassification Llama_Nemotron_Nano_VL
    LlavaForConditionalGeneration LlavaNextForConditionalGeneration LlavaNextVideoForConditionalGeneration
    LlavaOnevision2ForConditionalGeneration LlavaOnevisionForConditionalGeneration LongcatFlashForCausalLM
    LongcatFlashNgramForCausalLM Mamba2ForCausalLM MiDashengLMModel MiMoForCausalLM MiMoV2FlashForCausalLM
    MiMoV2ForCausalLM MiMoV2OmniForCausalLM MingV3ASRForConditionalGeneration MiniCPM3ForCausalLM MiniCPM5MoEForCausalLM
    MiniCPMForCausalLM MiniCPMO MiniCPMOcrForConditionalGeneration MiniCPMV MiniCPMV4_6ForConditionalGeneration
    MiniCPMV4_7ForConditionalGeneration MiniMaxM2ForCausalLM MiniMaxM3SparseForCausalLM
    MiniMaxM3SparseForConditionalGeneration Ministral3ForCausalLM Mistral3ForConditionalGeneration MistralForCausalLM
    MistralLarge3ForCausalLM MistralLarge4ForCausalLM MixtralForCausalLM ModernBertForSequenceClassification
    Molmo2ForConditionalGeneration MolmoForCausalLM Moondream3ForCausalLM MoonshotKimiaForCausalLM MossAudioModel
    MossTranscribeDiarizeForConditionalGeneration MuseGlimmerForCausalLM MuseGlimmerForConditionalGeneration
    MuseSparkForConditionalGeneration NVLM_D Nemotron3_5TranscribeForConditionalGeneration
    Nemotron4ForConditionalGeneration NemotronForCausalLM NemotronHForCausalLM NemotronHPuzzleForCausalLM
    NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3
    NemotronLabsDiffusionForCausalLM NemotronLabsDiffusionModel NemotronParseForConditionalGeneration OPTForCausalLM
    OlmoHybridForCausalLM OpenCUAForConditionalGeneration OpenVLAForActionPrediction OrionForCausalLM Ovis Ovis2_5
    Ovis2_6ForCausalLM Ovis2_6_MoeForCausalLM PaddleOCRVLForConditionalGeneration PaliGemmaForConditionalGeneration
    PanguEmbeddedForCausalLM PanguProMoEV2ForCausalLM PanguUltraMoEForCausalLM Param2MoEForCausalLM Phi3VForCausalLM
    Phi4ForCausalLMV Phi4MMForCausalLM PhiMoEForCausalLM PixtralForConditionalGeneration Plamo3ForCausalLM
    QianfanOCRForConditionalGeneration Qwen2AudioForConditionalGeneration Qwen2VLForConditionalGeneration
    Qwen2_5OmniThinkerForConditionalGeneration Qwen2_5_VLForConditionalGeneration Qwen3ASRForConditionalGeneration
    Qwen3ASRRealtimeGeneration Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM
    Qwen3OmniMoeThinkerForConditionalGeneration Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration
    Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration Qwen3_5ForSlotDecision Qwen3_5MoeForCausalLM
    Qwen3_5MoeForConditionalGeneration Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration RForConditionalGeneration
    RadioMBartPrefixForCausalLM RicursiveForCausalLM Rnj1ForCausalLM RobertaForSequenceClassification
    ShieldGemma2ForImageClassification SkyworkR1VChatModel SmolVLMForConditionalGeneration SolarForCausalLM
    Step1ForCausalLM Step3TextForCausalLM Step3VLForConditionalGeneration Step3p5ForCausalLM
    Step3p7ForConditionalGeneration Step5ForCausalLM Step5ForConditionalGeneration StepVLForConditionalGeneration
    UltravoxModel UnlimitedOCR2TextForCausalLM UnlimitedOCRForCausalLM VoxtralForConditionalGeneration
    VoxtralRealtimeGeneration WhisperForConditionalGeneration XLMRobertaForSequenceClassification Zamba2ForCausalLM
    ZayaForCausalLM
""")
"""vLLM has code of its own for these."""

TRANSFORMERS_ARCHITECTURES = _names("""
    AXK1ForCausalLM ArceeForCausalLM AriaForConditionalGeneration CwmForCausalLM Emu3ForConditionalGeneration
    Ernie4_5ForCausalLM ExaoneForCausalLM FlexOlmoForCausalLM GPTBigCodeForCausalLM GPTJForCausalLM GPTNeoXForCausalLM
    GemmaForCausalLM GlmForCausalLM GraniteDoclingForConditionalGeneration HunYuanDenseV1ForCausalLM
    HunYuanMoEV1ForCausalLM HunYuanVLForConditionalGeneration IQuestCoderForCausalLM InternLM3ForCausalLM
    Jais2ForCausalLM Kolibri1ForCausalLM LlamaForCausalLM LlamaModel MellumForCausalLM MistralModel
    ModernBertDecoderForCausalLM NanbeigeForCausalLM Olmo2ForCausalLM Olmo3ForCausalLM OlmoForCausalLM OlmoeForCausalLM
    OmniASRForConditionalGeneration Phi3ForCausalLM PhiForCausalLM Qwen2ForCausalLM Qwen2Model Qwen2MoeForCausalLM
    SarvamMLAForCausalLM SarvamMoEForCausalLM SeedOssForCausalLM SmolLM3ForCausalLM StableLmForCausalLM
    Starcoder2ForCausalLM VaultGemmaForCausalLM VibeVoiceAsrForConditionalGeneration YoutuForCausalLM
""")
"""vLLM lists these too, but runs them with transformers' code."""

DROPPED_ARCHITECTURES = _names("""
    AquilaForCausalLM AquilaModel ArcticForCausalLM AyaVisionForConditionalGeneration BaiChuanForCausalLM
    BaichuanForCausalLM BambaForCausalLM BartForConditionalGeneration BartModel ChameleonForConditionalGeneration Cheers
    CheersForConditionalGeneration DbrxForCausalLM DonutForConditionalGeneration Dots1ForCausalLM
    ErnieForSequenceClassification ErnieForTokenClassification ErnieModel Fairseq2LlamaForCausalLM
    FalconMambaForCausalLM FireRedLIDForConditionalGeneration Florence2ForConditionalGeneration FuyuForCausalLM GritLM
    Grok1ForCausalLM Grok1ModelForCausalLM HCXVisionForCausalLM InternLM2VEForCausalLM InternLMForCausalLM
    JAISLMHeadModel JambaForCausalLM JambaForSequenceClassification KeyeForConditionalGeneration
    KeyeVL1_5ForConditionalGeneration MBartForConditionalGeneration MPTForCausalLM MambaForCausalLM
    MantisForConditionalGeneration MiniMaxForCausalLM MiniMaxM1ForCausalLM MiniMaxText01ForCausalLM
    MiniMaxVL01ForConditionalGeneration MllamaForConditionalGeneration MotifForCausalLM MptForCausalLM
    MusicFlamingoForConditionalGeneration Nemotron3_5AsrForRNNT OpenPanguVLForConditionalGeneration OuroForCausalLM
    PersimmonForCausalLM Phi3SmallForCausalLM Phi4FlashForCausalLM Phi4MultimodalForCausalLM Plamo2ForCausalLM
    PrithviGeoSpatialMAE QWenLMHeadModel QwenVLForConditionalGeneration RWForCausalLM StableLMEpochForCausalLM
    Tarsier2ForConditionalGeneration TarsierForConditionalGeneration TeleChat2ForCausalLM TeleChat3ForCausalLM
    TeleChatForCausalLM TeleFLMForCausalLM XverseForCausalLM
""")

WITHOUT_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
"""Model types that are unstable in float16."""

METHODS = {
    "auto_awq": Method(7.5, ("bfloat16", "float16")),
    "auto_gptq": Method(6.0, ("bfloat16", "float16")),
    "awq": Method(7.5, ("bfloat16", "float16")),
    "awq_marlin": Method(7.5, ("bfloat16", "float16")),
    "compressed-tensors": Method(7.0, ("bfloat16", "float16", "float32")),
    "deepseek_v4_fp8": Method(7.5, ("bfloat16", "float16")),
    "experts_int8": Method(8.0, ("bfloat16", "float16")),
    "fp8": Method(7.5, ("bfloat16", "float16")),
    "gpt_oss_mxfp4": Method(8.0, ("bfloat16",)),
    "gptq": Method(6.0, ("bfloat16", "float16")),
    "gptq_marlin": Method(6.0, ("bfloat16", "float16")),
    "humming": Method(7.5, ("bfloat16", "float16")),
    "inc": Method(6.0, ("bfloat16", "float16")),
    "inkling2": Method(8.0, ("bfloat16",)),
    "modelopt": Method(8.0, ("bfloat16", "float16")),
    "modelopt_fp4": Method(7.5, ("bfloat16", "float16", "float8_e4m3fn")),
    "modelopt_int8": Method(7.5, ("bfloat16", "float16")),
    "modelopt_mixed": Method(7.5, ("bfloat16", "float16")),
    "modelopt_mxfp8": Method(8.0, ("bfloat16",)),
    "moe_wna16": Method(7.0, ("bfloat16", "float16")),
    "mxfp4": Method(8.0, ("bfloat16",)),
    "mxfp8": Method(8.0, ("bfloat16",)),
    "quark": Method(7.0, ("bfloat16", "float16")),
    "torchao": Method(7.5, ("bfloat16", "float16", "float32")),
    "w4afp8": Method(7.5, ("bfloat16", "float16")),
}
"""The quantization methods that are not deprecated."""

GPTQ_FORMATS = ((4, True), (8, True))
"""Bits, and whether they are symmetric."""
AWQ_BITS = (4,)
ADAPTER_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
MAX_LOGIT_BIASES = 1024

FLAG_ALIASES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
