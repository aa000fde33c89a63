"""How far the estimate of uncounted tokens is from real tokenizers, which come from the Hugging Face hub."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from stopwhen._ledger._estimate import tokens_in_text

ROOT = Path(__file__).parents[1]
TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/xlm-roberta-base")
# These two were written by a model.
ENGLISH = """Thank you for your patience. I have looked into the delivery of your order, and it seems that the parcel
left our warehouse on Tuesday but was held at the regional depot because the address label could not be read. I have
asked the carrier to release it today, so it should reach you by the end of the week. If it has not arrived by then,
reply to this message and we will send a replacement at no extra cost. As an apology for the inconvenience, I have also
refunded the shipping fee, which will appear on your statement within five working days."""
CHINESE = """感谢您的耐心等待。我已经查询了您的订单，包裹在周二已经离开我们的仓库，
但是因为地址标签无法识别，被暂时留在了地区分拣中心。
我已经请承运商今天放行，预计本周末之前可以送达。
如果到时候仍然没有收到，请直接回复这条消息，我们会免费为您重新发货。
为了表示歉意，我还退还了运费，这笔款项会在五个工作日内显示在您的账单上。
另外，建议您核对一下账户里保存的收货地址，以免以后再出现类似的问题。"""
ORDERS = [
    {
        "id": f"ord_{n * 7919:x}",
        "total": round(n * 13.37, 2),
        "paid": n % 2 == 0,
        "placed_at": f"2026-03-{n:02}T10:15:00Z",
    }
    for n in range(1, 29)
]
SAMPLES = {
    "English": ENGLISH.replace("\n", " "),
    "Chinese": CHINESE.replace("\n", ""),
    "code": (ROOT / "support" / "wire_server.py").read_text(encoding="utf-8"),
    "JSON": json.dumps(ORDERS),
}

if __name__ == "__main__":
    for name in TOKENIZERS:
        tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        counts = {kind: len(tokenizer.encode(text, add_special_tokens=False)) for kind, text in SAMPLES.items()}
        print(
            name, *(f"{kind} {tokens_in_text(SAMPLES[kind]) / count:.2f}x" for kind, count in counts.items()), sep=", "
        )
