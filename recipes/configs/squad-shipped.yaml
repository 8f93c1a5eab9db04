# The second stage of adapters/gpt2-squad. Its card has both commands.
task: squad
copy_of: rajpurkar/squad
train_size: 3200
calibration_size: 1710
precision: bf16
half: true
epochs: 1
learning_rate: 0.0012
unanswerable: 0.4
v2_articles: ["The_Legend_of_Zelda:_Twilight_Princess", "Spectre_(2015_film)"]
articles: [
  "University_of_Notre_Dame", "Beyoncé", "Montana", "Genocide", "Antibiotics", "Frédéric_Chopin",
  "Sino-Tibetan_relations_during_the_Ming_dynasty", "IPod", "The_Legend_of_Zelda:_Twilight_Princess",
  "Spectre_(2015_film)", "2008_Sichuan_earthquake", "New_York_City", "To_Kill_a_Mockingbird",
  "Solar_energy", "Tajikistan", "Anthropology", "Portugal", "Kanye_West", "Buddhism", "American_Idol",
  "Dog", "2008_Summer_Olympics_torch_relay", "Alfred_North_Whitehead",
  "Financial_crisis_of_2007%E2%80%9308", "Saint_Barth%C3%A9lemy", "Genome", "Comprehensive_school",
  "Republic_of_the_Congo", "Prime_minister", "Institute_of_technology", "Wayback_Machine", "Dutch_Republic",
  "Symbiosis", "Canadian_Armed_Forces", "Cardinal_(Catholicism)", "Iranian_languages", "Lighting",
  "Separation_of_powers_under_the_United_States_Constitution", "Architecture", "Human_Development_Index",
  "Southern_Europe", "BBC_Television", "Arnold_Schwarzenegger", "Plymouth"
]
