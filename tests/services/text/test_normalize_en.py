import pytest

from omnibus_services.text.english.speller import normalize_english

READINGS = {
    "$3.50": "three dollars and fifty cents",
    "$1, $0.99 or £1.01": "one dollar, ninety-nine cents or one pound and one penny",
    "$1,250.00": "one thousand two hundred and fifty dollars",
    "$1.5 million and €2bn": "one point five million dollars and two billion euros",
    "$50k": "fifty thousand dollars",
    "-$5 or 20 €": "minus five dollars or twenty euros",
    "$5-$10": "five dollars to ten dollars",
    "3.14 and .5": "three point one four and point five",
    "2.5 billion people": "two point five billion people",
    "1,000,000": "one million",
    "on 2024-03-15": "on March fifteenth, twenty twenty-four",
    "3/4/2021": "March fourth, twenty twenty-one",
    "25/12/1999": "December twenty-fifth, nineteen ninety-nine",
    "Jan. 5, 2005": "January fifth, two thousand and five",
    "on the 1st of May 1984": "on the first of May nineteen eighty-four",
    "in May 2020": "in May twenty twenty",
    "the 1990s and 80s": "the nineteen nineties and eighties",
    "1914-1918": "nineteen fourteen to nineteen eighteen",
    "at 3:05 pm or 9am": "at three oh five P.M. or nine A.M.",
    "10:00, 15:30": "ten o'clock, fifteen thirty",
    "I have 5 apples and 2 ambulances": "I have five apples and two ambulances",
    "1 km, 2.5kg, 60 mph": "one kilometer, two point five kilograms, sixty miles per hour",
    "-3°C and 45%": "minus three degrees Celsius and forty-five percent",
    "5-10 min": "five to ten minutes",
    "5 men": "five men",
    "the 21st, 1/2 and 2 3/4": "the twenty-first, one half and two and three quarters",
    "call 555-867-5309": "call five five five, eight six seven, five three zero nine",
    "007, A4, COVID-19": "zero zero seven, A four, COVID-nineteen",
    "version 1.12.3": "version one point twelve point three",
    "Dr. Lee lives on Elm St.": "Doctor Lee lives on Elm Street.",
    "Mr. Li vs. Mrs. Ng": "Mister Li versus Missus Ng",
    "e.g. in No. 5, etc.": "for example in number five, et cetera.",
    "up 5%-7%": "up five percent to seven percent",
    "20°-25°C": "twenty degrees to twenty-five degrees Celsius",
    "I waited--20 minutes": "I waited--twenty minutes",
    "$5-10 million": "five to ten million dollars",
    "$100k-150k": "one hundred thousand dollars to one hundred and fifty thousand dollars",
    "9am-5pm": "nine A.M. to five P.M.",
    "50000-60000": "fifty thousand to sixty thousand",
    "500-1250 ml": "five hundred to one thousand two hundred and fifty milliliters",
    "1-1/2 cups": "one and a half cups",
    "10 - 3 = 7": "ten minus three equals seven",
    "2**10": "two to the power of ten",
    "Dr. Émile, Dr. de Souza, Dr.Li": "Doctor Émile, Doctor de Souza, Doctor Li",
    "On Monday Dr. Lee saw St. Paul": "On Monday Doctor Lee saw Saint Paul",
    "Take Main St. Then 5th St. NW to Elm Dr.": (
        "Take Main Street. Then fifth Street Northwest to Elm Drive."
    ),
    "5m users, 5m high": "five million users, five meters high",
    "$1.5 M for 10k stars": "one point five million dollars for ten thousand stars",
    "the 1,000th": "the one thousandth",
    "It took 30s, or 00:01:05": "It took thirty seconds, or one minute and five seconds",
    "2024-01-15T10:30:00Z": "January fifteenth, twenty twenty-four at ten thirty UTC",
    "US$5": "five US dollars",
    "a 10 min walk, a $5 bill": "a ten minute walk, a five dollar bill",
    "Jan 5-7": "January fifth to seventh",
    "He said no. Fine.": "He said no. Fine.",
}


@pytest.mark.parametrize("written", READINGS)
def test_written_english_is_normalised_to_its_spoken_form(written):
    assert normalize_english(written) == READINGS[written]
