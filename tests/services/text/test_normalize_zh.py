import re

import pytest
from hypothesis import given, settings, strategies

from omnibus_services.text.normalize_zh import normalize_chinese

READINGS = {
    "10、15、110、101、1010": "十、十五、一百一十、一百零一、一千零一十",
    "2200人，120000人，100200300人": "两千两百人，十二万人，一亿零二十万零三百人",
    "1,234,567人": "一百二十三万四千五百六十七人",
    "3.14、0.5、1.2.3、007、１２": "三点一四、零点五、一点二点三、零零七、十二",
    "涨了12.5%，约1/3，10%~20%": "涨了百分之十二点五，约三分之一，百分之十到百分之二十",
    "2024-03-05，1990-1995年，3000年前": "二零二四年三月五日，一九九零到一九九五年，三千年前",
    "8:05、2:00、10:20:30": "八点零五分、两点、十点二十分三十秒",
    "打13812345678": "打幺三八幺二三四五六七八",
    "¥25.5、$3万、5km、-5℃": "二十五点五元、三万美元、五公里、负五摄氏度",
    "2个、第2个、12个、2月2日": "两个、第二个、十二个、二月二日",
    "1+2=3，5-2=3，3-5天，3:2": "一加二等于三，五减二等于三，三到五天，三比二",
    "GPT-4很好": "GPT-四很好",
}


@pytest.mark.parametrize("text", READINGS, ids=range(len(READINGS)))
def test_numbers_are_read_as_a_speaker_would(text):
    assert normalize_chinese(text) == READINGS[text]


@settings(derandomize=True, deadline=None)
@given(strategies.text("0123456789.,:-/%$年个 ", max_size=40))
def test_no_digit_is_left(text):
    assert not re.search("[0-9]", normalize_chinese(text))
