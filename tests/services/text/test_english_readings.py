"""Each kind of English token is read as a person would, beside the look-alikes that must not be."""

import pytest

from omnibus_services.text.english.speller import normalize_english, spell_english
from omnibus_services.text.words import split_words

# A line has the written form and the spoken one. A line without an arrow must not change.
KINDS = {
    "signs": """
        Open 9 - 5 on Friday. ⇒ Open nine to five on Friday.
        Arsenal 3 - 1 Chelsea ⇒ Arsenal three to one Chelsea
        We were 4 - 2 adults, 2 kids ⇒ We were four - two adults, two kids
        Episode 12 - 7 Tips ⇒ Episode twelve - seven Tips
        Clearly 10 - 3 leaves 7 ⇒ Clearly ten minus three leaves seven
        It was - 5 °C. ⇒ It was minus five degrees Celsius.
        It is - 3 degrees ⇒ It is minus three degrees
        London - 5 °C ⇒ London - five degrees Celsius
        －3°C ⇒ minus three degrees Celsius
        I <3 you, if x <3 ⇒ I love you, if x is less than three
        It is –3°C ⇒ It is minus three degrees Celsius
        -5 to −10 °F ⇒ minus five to minus ten degrees Fahrenheit
        x < 5, x > 5 ⇒ x is less than five, x is greater than five
        x<y and y>z ⇒ x is less than y and y is greater than z
        Use <div> here
        Go to Settings > General ⇒ Go to Settings then General
        10 - 3 ⇒ ten minus three
        What is 3 - 10? ⇒ What is three minus ten?
        $50 - $20 ⇒ fifty dollars minus twenty dollars
        Step 3 - 2 eggs ⇒ Step three - two eggs
        a B- in art, C++ and C# ⇒ a B minus in art, C plus plus and C sharp
        #1 of ~50, Q&A ⇒ number one of about fifty, Q and A
        Rated ★★★★☆ ⇒ Rated four out of five stars
    """,
    "maths": r"""
        6 × 10²³ ⇒ six times ten to the power of twenty-three
        1e-5 ⇒ one times ten to the power of minus five
        2*3*4 ⇒ two times three times four
        y = x² - 2x + 1 ⇒ y equals x squared minus two x plus one
        n-1 <= 0 ⇒ n minus one is less than or equal to zero
        H₂O and Ca²⁺ ⇒ H two O and Ca two plus
        as Darwin¹ wrote ⇒ as Darwin wrote
        $A = \pi r^2$ ⇒ A equals pi r squared
        \(x_1 \leq \frac{1}{2}\) ⇒ x sub one is less than or equal to one half
        $\frac{-b + \sqrt{d}}{2c}$ ⇒ minus b plus the square root of d, all over two c
        \(2\frac{1}{2}\) cups ⇒ two and one half cups
        $\sum_{i=1}^{n} i$ ⇒ the sum from i equals one to n i
        $5 or $10 ⇒ five dollars or ten dollars
    """,
    "fractions": """
        1/3rd, 2/3rds ⇒ one third, two thirds
        1/2 lb ⇒ half a pound
        1 1/2 hrs ⇒ one and a half hours
        1½ cups ⇒ one and a half cups
        ¾ tsp, 1/8" ⇒ three quarters of a teaspoon, an eighth of an inch
        a 1/2-inch slice ⇒ a half-inch slice
        I rate it 8/10 ⇒ I rate it eight out of ten
        120/80, 24/7 ⇒ one hundred and twenty over eighty, twenty-four seven
    """,
    "measures": """
        three 10s, two 6s ⇒ three tens, two sixes
        done in 6s ⇒ done in six seconds
        In 2020 min wage rose. ⇒ In twenty twenty minimum wage rose.
        6'2" ⇒ six feet two inches
        He said "I am 25" ⇒ He said "I am twenty-five"
        230 V ⇒ two hundred and thirty volts
        2 tsp ⇒ two teaspoons
        5 m.p.h. or so ⇒ five miles per hour or so
        a 13 A fuse, seat 12A ⇒ a thirteen amp fuse, seat twelve A
        1 in 5 ⇒ one in five
        a 9x13 in. pan ⇒ a nine by thirteen inch pan
        85 m², 9 m/s² ⇒ eighty-five square meters, nine meters per second squared
        10 mg/kg ⇒ ten milligrams per kilogram
        2h 45m ⇒ two hours forty-five minutes
        40°26′N ⇒ forty degrees twenty-six minutes north
    """,
    "money": """
        $350/yr ⇒ three hundred and fifty dollars per year
        ₹1,50,000 ⇒ one hundred and fifty thousand rupees
        Rs. 5 lakh, 50 USD ⇒ five lakh rupees, fifty US dollars
        €3,50 or 50¢ ⇒ three euros and fifty cents or fifty cents
        a $3 T-shirt ⇒ a three dollar T-shirt
        $5 million dollars ⇒ five million dollars
    """,
    "ranges": """
        Psalm 23:1-6 ⇒ Psalm twenty-three, one to six
        Boeing 737-800 ⇒ Boeing seven thirty-seven-eight hundred
        Boeing 747s ⇒ Boeing seven forty-sevens
        128-1024 MB ⇒ one hundred and twenty-eight to one thousand and twenty-four megabytes
        325-1275 words ⇒ three hundred and twenty-five to one thousand two hundred and seventy-five words
        9:00 - 17:00 ⇒ nine o'clock to seventeen hundred
        1960s-80s ⇒ nineteen sixties to eighties
        10 - 20 people ⇒ ten to twenty people
        Mon-Fri, Q1-Q3 ⇒ Monday to Friday, Q one to Q three
        2010–present ⇒ twenty ten to present
        They won 2 - 1 with 4-4-2 ⇒ They won two to one with four-four-two
        2 F-35s ⇒ two F-thirty-fives
    """,
    "codes": """
        Your code is: 4829 ⇒ Your code is: four eight two nine
        Your Acme code for today is 4829. ⇒ Your Acme code for today is four eight two nine.
        Your code is 4829 thanks. ⇒ Your code is four eight two nine thanks.
        The code is 5000 lines long ⇒ The code is five thousand lines long
        Call 911 guys! ⇒ Call nine one one guys!
        DC 20500-0003 ⇒ DC two zero five zero zero, zero zero zero three
        +44 20 7946 0958 ⇒ plus four four, two zero, seven nine four six, zero nine five eight
        555-1234 ⇒ five five five, one two three four
        Call 911 ⇒ Call nine one one
        Call 100 people ⇒ Call one hundred people
        Your code is 482913 ⇒ Your code is four eight two nine one three
        The code is 500 lines long ⇒ The code is five hundred lines long
        7301 is your code ⇒ seven three zero one is your code
        PIN 1984 ⇒ PIN one nine eight four
        Order #48291 ships ⇒ Order number four eight two nine one ships
        Room 101, 1080p ⇒ Room one oh one, ten eighty p
        1Z99A1 ⇒ one Z nine nine A one
    """,
    "numbers and dates": """
        12 500 ml bottles ⇒ twelve, five hundred milliliter bottles
        By age 25 300 people had left ⇒ By age twenty-five, three hundred people had left
        12 500 people, 25 000 ⇒ twelve thousand five hundred people, twenty-five thousand
        2048 bytes ⇒ two thousand and forty-eight bytes
        Chaucer (1343–1400) ⇒ Chaucer (thirteen forty-three to fourteen hundred)
        Battle of 1066 ⇒ Battle of ten sixty-six
        8000000000 people ⇒ eight billion people
        ships 12/25, cut by 1/3 ⇒ ships December twenty-fifth, cut by one third
        1 000 000 ⇒ one million
        100 200 300 ⇒ one hundred two hundred three hundred
        15.01.2020 ⇒ January fifteenth, twenty twenty
        4ᵗʰ ⇒ fourth
        Python 3.11, v2.9.1 ⇒ Python three point eleven, version two point nine point one
        on 3/15 ⇒ on March fifteenth
        5-7 March ⇒ the fifth to the seventh of March
        in 1066, the '90s ⇒ in ten sixty-six, the nineties
        Jan saw the Sun
        at 7.30pm. ⇒ at seven thirty P.M.
        in 2:01:09 ⇒ in two hours one minute and nine seconds
        16:9 ⇒ sixteen to nine
    """,
    "addresses": """
        Port St. Lucie, Yves St. Laurent ⇒ Port Saint Lucie, Yves Saint Laurent
        on Lake St. Clair, Bury St. Edmunds ⇒ on Lake Saint Clair, Bury Saint Edmunds
        on Main St. today, the Wall St. Journal ⇒ on Main Street today, the Wall Street Journal
        12 Main St. Boston is near. ⇒ twelve Main Street. Boston is near.
        350 W. 42nd St., Apt. 4 ⇒ three fifty West forty-second Street, Apartment four
        Visit St. Louis ⇒ Visit Saint Louis
        https://example.com/a_b?n=42 ⇒ example dot com slash a underscore b question mark n equals forty-two
        jo.doe+x@mail.co.uk. ⇒ jo dot doe plus x at mail dot co dot UK.
        10.0.0.1:80 ⇒ ten dot zero dot zero dot one colon eighty
    """,
    "Roman numerals": """
        In World War II, IV drips were rare ⇒ In World War two, I.V. drips were rare
        Schedule IV drugs ⇒ Schedule four drugs
        Henry VIII ⇒ Henry the Eighth
        Charles I was executed ⇒ Charles the First was executed
        I told Charles I was late
        CHAPTER IV ⇒ Chapter four
        World War II, Super Bowl LVIII ⇒ World War two, Super Bowl fifty-eight
        Part I covers it ⇒ Part one covers it
        the part I like, Malcolm X, Appendix C, James V. Smith
        IV drip ⇒ I.V. drip
    """,
    "capitals and abbreviations": """
        IT WAS US AGAINST THE TIDE, said the BBC ⇒ It was us against the tide, said the BBC
        CALL THE FBI OR THE US ARMY ⇒ Call the FBI or the US army
        The US IT sector and NASA JPL
        Locked? No. 4 keys are missing. ⇒ Locked? No. Four keys are missing.
        No. 4 keys are missing. ⇒ No. Four keys are missing.
        Room No. 4 ⇒ Room number four
        No. 4 is empty ⇒ number four is empty
        No. 4 wins the race ⇒ number four wins the race
        Gov. Lee w/ Acme Inc. ⇒ Governor Lee with Acme Incorporated.
        Weʼll pay $2 😀 [1][2]. ⇒ We'll pay two dollars.
    """,
}
LINES = [(kind, line.strip()) for kind, lines in KINDS.items() for line in lines.strip().splitlines()]


@pytest.mark.parametrize(("kind", "line"), LINES)
def test_a_token_is_read_as_a_person_would(kind, line):
    written, _, spoken = line.partition(" ⇒ ")
    assert normalize_english(written) == (spoken or written)


@pytest.mark.parametrize(
    ("written", "is_letter"),
    [("How To Plan A Wedding", False), ("Why Plan A Failed", True), ("A as in apple", True)],
)
def test_a_capital_a_is_spelt_only_if_it_is_the_letter(written, is_letter):
    assert [reading.spoken for reading in spell_english(written)] == ["A"] * is_letter


@pytest.mark.parametrize(
    "words",
    [
        {"$1.5": "one point five", "million": "million dollars"},
        {"123": "one hundred and twenty-three", "km/h": "kilometers per hour"},
        {"1": "one", "1/2": "and a half", "hrs": "hours"},
        {"Jan.": "January", "21,": "twenty-first,", "1984": "nineteen eighty-four"},
        {"11:45": "eleven forty-five", "pm": "P.M."},
        {"+44": "plus four four,", "20": "two zero,", "794609": "seven nine four six zero nine"},
        {"$y": "y", "=": "equals", r"\pi": "pi", "r^2$": "r squared"},
    ],
)
def test_each_written_word_keeps_its_own_spoken_words(words):
    written = " ".join(words)
    split = split_words(written, spell_english(written))
    assert {word.written.strip(): word.spoken.strip() for word in split} == words
